import os

import pytest

from mlcspec import Engine
from serving import built, model_flags, serve


@pytest.fixture(scope="session")
def server():
    flags = [
        *model_flags(),
        *("--allow-origins", '["https://App.example/"]', "--allow-methods", "get,post"),
        *("--allow-hosts", "proxy.example", "--enable-debug"),
        *("--max-body-bytes", "20000", "--max-queue-size", "64"),
    ]
    key = {"MLCSPEC_API_KEY": "sesame\r"}  # as read from a file with CRLF
    with serve(*flags, key="sesame", env=os.environ | key) as running:
        yield running


@pytest.fixture(scope="session")
def engine():
    """For servers in this process, where a test can hold the engine still or shorten a limit."""
    folder, library = built()
    with Engine(folder, "cpu", model_lib=library, overrides="threads=1") as engine:
        yield engine
