import gc
import os
import runpy
import signal
from pathlib import Path

import pytest

from hardware import GPUS, in_turn, prepare_for, usable

# A shell starts background jobs with Ctrl-C ignored, and several tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--gpus-in-turn",
        action="store_true",
        help="Run each value of a parameter on every kind of GPU, but not each combination.",
    )


@pytest.hookimpl(tryfirst=True)  # before -m and -k, so that they do not change the turns
def pytest_collection_modifyitems(config, items):
    if config.getoption("gpus_in_turn"):
        items[:] = in_turn(items)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all the tests and all that they import


def pytest_runtest_setup(item):
    prepare_for(item)


@pytest.fixture(scope="session", autouse=True)
def cache_home(tmp_path_factory):
    """One cache for the run, so that each tiny library is compiled once."""
    with pytest.MonkeyPatch.context() as patch:
        home = os.environ.get("MLCSPEC_TEST_HOME") or tmp_path_factory.mktemp("home")
        patch.setenv("MLCSPEC_HOME", str(home))
        yield home


@pytest.fixture(scope="session", autouse=True)
def no_cpu_libraries():
    """Each would double a compilation, and the suites have references of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mlcspec.stages.compile.needs_cpu_library", lambda spec, kind: False)
        yield


@pytest.fixture(scope="session", autouse=True)
def dropped_drafters(tmp_path_factory):
    """A file with a line for each drafter that has crashed, in this process or in a child."""
    site, file = Path(__file__).with_name("site"), tmp_path_factory.mktemp("drafters") / "dropped"
    file.touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLCSPEC_TEST_DROPPED", str(file))
        patch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        runpy.run_path(str(site / "sitecustomize.py"))
        yield file


@pytest.fixture(autouse=True)
def no_drafter_crashes(dropped_drafters):
    """An engine drops such a drafter and answers as before, so no other assertion would notice."""
    yield
    dropped = dropped_drafters.read_text()
    dropped_drafters.write_text("")
    assert not dropped


@pytest.fixture
def planted_crash(dropped_drafters, no_drafter_crashes):
    """For a test that makes a drafter crash."""
    yield
    assert dropped_drafters.read_text()
    dropped_drafters.write_text("")


@pytest.fixture(scope="session", params=["cpu", *GPUS])
def device(request, cache_home):
    """Every device runs the same kernel and exactness suites."""
    return usable(request.param)
