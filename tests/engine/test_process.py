"""An engine in the process that hosts it: forks, limits on threads and a container's quotas."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from mlcspec.host import cpu
from mlcspec.runtime.cpu import Cpu
from serving import PATIENCE_S, built


def run(program):
    folder, library = built()
    preamble = f"""
import ctypes, os, signal, psutil
from mlcspec import Engine, MlcspecError
def engine(threads):
    return Engine({folder!r}, model_lib={library!r}, overrides={{"threads": threads}})
def answer(engine):
    return engine.generate("a" * 250, max_tokens=4, seed=1).token_ids
"""
    subprocess.run([sys.executable, "-c", preamble + program], check=True, timeout=PATIENCE_S)


def test_a_forked_child_is_refused_its_parents_engine_and_can_open_its_own():
    run("""
parent = engine(3)
expected = answer(parent)
stream = parent.stream("a", max_tokens=250, ignore_eos=True)
next(stream)
if os.fork() == 0:
    signal.alarm(60)
    for use in (lambda: answer(parent), lambda: list(stream)):
        try:
            use()
        except MlcspecError as error:
            assert "forked process" in str(error)
        else:
            raise AssertionError
    own = engine(3)
    assert answer(own) == expected
    assert psutil.Process().num_threads() >= 4  # this one, the engine's and two workers
else:
    assert os.wait()[1] == 0 and answer(parent) == expected
""")


def test_threads_that_cannot_be_started_are_done_without():
    run("""
first, second = engine(1), engine(4)
expected = answer(first)
libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(256)
libc.pthread_attr_init(attributes)
libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))  # no new thread can start
assert libc.pthread_setattr_default_np(attributes) == 0
assert answer(second) == expected
""")


@pytest.mark.parametrize(
    ("files", "threads", "free"),
    [
        ({}, 8, 9000),
        ({"cpu.max": "max 100000", "memory.max": "max"}, 8, 9000),
        ({"cpu.max": "250000 100000", "memory.max": "4000"}, 2, 4000),
        ({"cpu.max": "50000 100000", "memory.max": "20000"}, 1, 9000),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8, 9000),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3, 9000),
        ({"memory/memory.limit_in_bytes": "4000"}, 8, 4000),
    ],
)
def test_a_containers_limits_set_the_defaults(monkeypatch, tmp_path, files, threads, free):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cpu, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(100_000, 100_008))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=9000))
    assert (cpu.default_threads(), Cpu().free_bytes()) == (threads, free)
