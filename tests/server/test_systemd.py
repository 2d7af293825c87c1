"""The manual's unit, and what it relies on of the server."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from serving import MLCSPEC, PATIENCE_S, Server, built, examples, wait_until

pytestmark = pytest.mark.faults


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    (unit,) = examples("service.md", "ini")
    path = tmp_path / "mlcspec.service"
    path.write_text(unit.replace("/opt/mlcspec/bin/mlcspec", sys.executable))
    result = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert result.returncode == 0 and "mlcspec" not in result.stdout + result.stderr


@contextmanager
def started(tmp_path, *models):
    """From a config file and the environment. It is yielded as soon as its port is open."""
    tables = (f'[[models]]\nmodel = "{m}"\nserved_model_name = "{i}"' for i, m in enumerate(models))
    (config := tmp_path / "config.toml").write_text("\n".join(['log_format = "json"', *tables]))
    variables = {"MLCSPEC_PORT": "0", "MLCSPEC_DEVICE": "cpu", "MLCSPEC_API_KEY": "unused"}
    options = {"stderr": subprocess.PIPE, "text": True, "env": os.environ | variables, "cwd": "/"}
    with subprocess.Popen([*MLCSPEC, "serve", "--config", config], **options) as process:
        try:
            port = re.search(r"\d+$", json.loads(process.stderr.readline())["url"])[0]
            yield Server(int(port), process=process)
        finally:
            process.kill()


@pytest.fixture
def endless(tmp_path):
    """A model that never finishes loading: its calibration text is a pipe that nobody writes to."""
    os.mkfifo(pipe := tmp_path / "pipe.txt")
    return f'{built(quantization="q4f16_1")[0]}"\ncalibration = "{pipe}'


def ending(server):
    log = server.process.communicate(timeout=PATIENCE_S)[1]
    return server.process.returncode, [json.loads(line)["message"] for line in log.splitlines()]


def test_sigterm_ends_the_first_load(tmp_path, endless):
    with started(tmp_path, endless) as server:
        assert server.fetch("/health").status == 503
        with closing(server.send("/v1/completions", {"prompt": "Hi"})) as waiting:
            wait_until(lambda: server.metrics()["queue_size"] == 1)
            server.process.terminate()
            assert b"The server is stopping." in waiting.getresponse().read()
        assert ending(server) == (143, ["Request"])


def test_sigterm_does_not_wait_for_a_load_that_nobody_waits_for(tmp_path, endless):
    with started(tmp_path, built()[0], endless) as server:
        body = {"prompt": "Hi", "max_tokens": 1}
        abandoned = server.send("/v1/completions", body | {"model": "1"})
        wait_until(lambda: server.metrics()["queue_size"] == 1)
        assert server.fetch("/v1/completions", body).status == 200
        abandoned.close()
        server.process.terminate()
        status, messages = ending(server)
    assert status == 0 and messages.count("Request") == 2 and messages.count("Loaded") == 1
