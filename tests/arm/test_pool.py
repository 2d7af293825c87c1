"""An emulator on x86 keeps x86's order of memory, so it cannot show that the pool suits ARM."""

import subprocess
from pathlib import Path

import pytest

import mlcspec

POOL = (Path(mlcspec.__file__).parent / "compiler" / "cpu" / "pool.cc").read_text()
pytestmark = pytest.mark.arm


def stress(pool, folder):
    (folder / "pool.cc").write_text(pool)
    source, program = Path(__file__).with_name("pool_stress.cc"), folder / "stress"
    flags = ["-std=c++17", "-O1", "-fsanitize=thread", f"-I{folder}"]
    subprocess.run(["c++", *flags, source, "-o", program], check=True)
    # The sanitizer cannot start where addresses are as random as recent kernels make them.
    return subprocess.run(["setarch", "-R", program], capture_output=True, text=True, timeout=120)


def test_the_pool_has_no_race(tmp_path):
    run = stress(POOL, tmp_path)
    assert (run.returncode, run.stderr) == (0, "")


@pytest.mark.parametrize("ordering", ["memory_order_release", "memory_order_acquire"])
def test_a_pool_that_only_x86_could_run_is_caught(tmp_path, ordering):
    assert "data race" in stress(POOL.replace(ordering, "memory_order_relaxed"), tmp_path).stderr
