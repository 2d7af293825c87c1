"""Which cores of a mixed CPU are used, on made-up sysfs trees."""

import os
from pathlib import Path

import pytest

from mlcspec.host import cpu
from mlcspec.runtime.discovery import open_device
from serving import built

PHONE = [280] * 3 + [855] * 4 + [1024]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Returns the set of CPUs that the thread may use, which follows sched_setaffinity."""

    def make(capacities, allowed=None, threads_per_core=1):
        for index, capacity in enumerate(capacities):
            (topology := tmp_path / f"cpu{index}" / "topology").mkdir(parents=True)
            first = index - index % threads_per_core
            siblings = f"{first}-{first + threads_per_core - 1}\n"
            (topology / "thread_siblings_list").write_text(siblings)
            if capacity:
                (topology.parent / "cpu_capacity").write_text(f"{capacity}\n")
        allowed = set(allowed or range(len(capacities)))
        monkeypatch.setattr(cpu, "CPUS", tmp_path)
        monkeypatch.setattr("mlcspec.host.cgroup.ROOT", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda thread: set(allowed))
        monkeypatch.setattr(os, "sched_setaffinity", lambda _, to: allowed.intersection_update(to))
        return allowed

    return make


@pytest.fixture(scope="module")
def loaded():
    device = open_device("cpu")
    device.load(Path(built()[1]))
    return device


@pytest.mark.parametrize(
    ("capacities", "allowed", "used"),
    [
        pytest.param(PHONE, None, range(3, 8), id="three kinds"),
        pytest.param([1024] * 2 + [400] * 6, None, range(2), id="fast ones first"),
        pytest.param([620] * 4 + [1024] * 4, None, range(8), id="none is slow"),
        pytest.param([1024] * 4, None, range(4), id="all alike"),
        pytest.param([None] * 4, None, range(4), id="not told"),
        pytest.param(PHONE, {0, 1, 2}, range(3), id="only slow ones allowed"),
        pytest.param(PHONE, {0, 1, 7}, [7], id="one fast one allowed"),
    ],
)
def test_slow_cores_are_left_out(loaded, machine, capacities, allowed, used):
    affinity = machine(capacities, allowed)
    assert cpu.default_threads() == len(used)
    loaded.enter_thread(None)
    assert affinity == set(used) and cpu.default_threads() == len(used)


@pytest.mark.parametrize(("threads", "used"), [(2, range(3, 8)), (5, range(3, 8)), (6, range(8))])
def test_threads_that_outnumber_the_fast_cores_get_all(loaded, machine, threads, used):
    affinity = machine(PHONE)
    loaded.enter_thread(threads)
    assert affinity == set(used)


def test_hardware_threads_count_once(machine):
    machine([1024] * 4 + [300] * 4, threads_per_core=2)
    assert cpu.default_threads() == 2
