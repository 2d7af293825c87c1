import os

import pytest

from serving import model_flags, serve


@pytest.fixture(scope="session")
def server():
    flags = [
        *model_flags(),
        *("--allow-origins", '["https://app.example/"]', "--allow-methods", "get,post"),
        "--enable-debug",
        *("--max-body-bytes", "20000", "--max-queue-size", "64"),
    ]
    key = {"MLCSPEC_API_KEY": "sesame\r"}  # as read from a file with CRLF
    with serve(*flags, key="sesame", env=os.environ | key) as running:
        yield running
