"""A pytest plugin that compiles each test's kernels for a bundle, and runs none of them."""

import shutil
from pathlib import Path

import kernel_libraries
import pytest
from bundle.precompiled import kernels_of_this_test

import hardware
from mlcspec.host.files import replacing, short_digest

compile_functions = kernel_libraries.compile_functions
hardware.usable, hardware.prepare_for = lambda kind: kind, lambda test: None


def pytest_addoption(parser):
    parser.addoption("--kept", type=Path, help="The folder of libraries kept between builds.")
    parser.addoption("--bundled", type=Path, help="The bundle's folder of libraries.")
    parser.addoption("--arch")


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if "build" in item.fixturenames]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    options = item.config.option

    def record(kind, functions, arch, output):
        name = kernels_of_this_test()
        if not (library := options.kept / short_digest(item.path.read_text()) / name).exists():
            with replacing(library) as partial:
                compile_functions(kind, functions, options.arch.replace(",", " ").split(), partial)
        shutil.copy(library, options.bundled)
        pytest.skip("compiled")

    kernel_libraries.compile_functions = record
