"""A log that cannot be written changes nothing else."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import logging
from mlcspec.cli.terminal import plain_messages, suggest

with plain_messages():
    logging.getLogger("mlcspec").warning("a note " * 9999)
    logging.getLogger("another.library").warning("a note")
    suggest("serve")
    print("the answer")
"""


@pytest.mark.parametrize("redirection", ["", "2>/dev/full", "2>&-"], ids=["pipe", "full", "closed"])
def test_the_command_goes_on_and_succeeds(redirection):
    reader, writer = os.pipe()
    os.close(reader)
    command = ["sh", "-c", f'"$0" -c "$1" {redirection}', sys.executable, PROGRAM]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=writer)
    os.close(writer)
    assert (run.returncode, run.stdout) == (0, b"the answer\n")
