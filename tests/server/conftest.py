import os

import pytest

from serving import model_flags, serve


@pytest.fixture(scope="session")
def server():
    flags = [
        *model_flags(),
        *("--allow-origins", '["https://app.example"]', "--enable-debug"),
        *("--max-body-bytes", "20000", "--max-queue-size", "64"),
    ]
    with serve(*flags, key="sesame", env=os.environ | {"MLCSPEC_API_KEY": "sesame"}) as running:
        yield running
