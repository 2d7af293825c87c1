import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def cache_home(tmp_path_factory):
    """One cache for the run, so that each tiny library is compiled once."""
    with pytest.MonkeyPatch.context() as patch:
        home = os.environ.get("MLCSPEC_TEST_HOME") or tmp_path_factory.mktemp("home")
        patch.setenv("MLCSPEC_HOME", str(home))
        yield home
