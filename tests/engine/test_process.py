"""An engine in the process that hosts it: forks, limits on threads and a container's quotas."""

import subprocess
import sys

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
