import os
from types import SimpleNamespace

import pytest

from mlcspec.host import cgroup, cpu
from mlcspec.runtime.cpu import Cpu

V1 = "5:cpu,cpuacct:/slurm/job\n4:memory:/slurm/job:7\n1:name=systemd:/other\n0::/other"
V2 = "0::/system.slice/llm.service"


@pytest.fixture
def defaults(monkeypatch, tmp_path):
    """Threads and free bytes, on a machine with 8 cores and 9,000 bytes."""

    def under(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return cpu.default_threads(), Cpu().free_bytes()

    monkeypatch.setattr(cgroup, "ROOT", tmp_path)
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(100_000, 100_008))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=9000))
    return under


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
def test_a_container_sees_its_own_group_as_the_root(defaults, files, threads, free):
    assert defaults(V1, files) == defaults("0::/", files) == (threads, free)


def test_what_a_group_holds_is_not_free_but_for_the_page_cache(defaults):
    stat = "anon 1000\nfile 2500\nshmem 500\nactive_file 1500\ninactive_file 500"
    files = {"memory.max": 4000, "memory.current": 3500, "memory.stat": stat}
    assert defaults("0::/", files) == (8, 2500)
    assert defaults("0::/", files | {"memory.high": 1000}) == (8, 0)


def test_the_tightest_limit_along_the_path_counts(defaults):
    files = {
        "system.slice/memory.max": 8000,
        "system.slice/memory.current": 5000,
        "system.slice/cpu.max": "600000 100000",
        "system.slice/llm.service/memory.max": 4000,
        "system.slice/llm.service/memory.current": 100,
        "system.slice/llm.service/cpu.max": "300000 100000",
        "system.slice/other.service/memory.max": 1,
    }
    assert defaults(V2, files) == (3, 3000)


def test_slurms_limits_in_version_1(defaults):
    files = {
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "memory/slurm/job:7/memory.limit_in_bytes": 4000,
        "memory/slurm/job:7/memory.usage_in_bytes": 3000,
        "memory/slurm/job:7/memory.stat": "inactive_file 1\ntotal_inactive_file 700",
        "cpu/slurm/cpu.cfs_quota_us": 200000,
        "cpu/slurm/cpu.cfs_period_us": 100000,
    }
    assert defaults(V1, files) == (2, 1700)
