"""On a described machine: two sockets of four two-thread cores, and a node of memory alone."""

import os
import socket

import pytest

from mlcspec.cli.model_flags import ModelFlags
from mlcspec.cluster.placement import claim_placement
from mlcspec.cluster.plan import Machine, RayNode, plan
from mlcspec.engine.core import EngineCore
from mlcspec.engine.sharing import Share
from mlcspec.errors import MlcspecError
from mlcspec.host import cgroup, numa
from serving import built

GIB = 2**30
SOCKETS = [{0, 1, 2, 3, 8, 9, 10, 11}, {4, 5, 6, 7, 12, 13, 14, 15}]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    files = {}
    for node, (cpus, gib) in enumerate([("0-3,8-11", 64), ("4-7,12-15", 16), ("", 256)]):
        files[f"node/node{node}/cpulist"] = cpus
        files[f"node/node{node}/meminfo"] = f"Node {node} MemTotal:       {gib << 20} kB"
    for cpu in range(16):
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(numa, "SYSTEM", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    monkeypatch.setattr(cgroup, "cores", list)
    return Machine(socket.gethostname(), Machine.here("cpu").places, 60 * GIB)


@pytest.fixture
def placements(request):
    taken = []

    def take(layout, count=None):
        name = f"test-{os.getpid()}-{request.node.name}"[:80]
        new = [claim_placement(layout, name) for _ in range(count or layout.replicas)]
        taken.extend(new)
        return new

    yield take
    for placement in taken:
        placement.claim.close()


def test_auto_gives_each_socket_a_replica_and_its_share_of_memory(machine, placements):
    layout = plan([RayNode(16, 0, machine)], "cpu", None, None)
    assert (layout.replicas, layout.cpus) == (2, 8)
    assert [
        (placement.cpus, placement.threads, placement.memory_bytes)
        for placement in placements(layout)
    ] == [
        (SOCKETS[0], 4, 30 * GIB),  # half of what is free
        (SOCKETS[1], 4, 16 * GIB),  # all that its node has
    ]


@pytest.mark.parametrize("replicas", range(1, 11))
def test_no_replica_spans_sockets_or_splits_a_core(machine, placements, replicas):
    layout = plan([RayNode(16, 0, machine)], "cpu", replicas, None)
    taken = placements(layout)
    for placement in taken:
        assert any(placement.cpus <= cpus for cpus in SOCKETS)
        assert {cpu ^ 8 for cpu in placement.cpus} == placement.cpus
        assert placement.threads == len(placement.cpus) // 2
    every = sorted(cpu for placement in taken for cpu in placement.cpus)
    assert replicas == 1 or set(every) == set(range(16))
    assert replicas > 8 or len(every) == len(set(every))
    assert sum(placement.memory_bytes for placement in taken) <= 60 * GIB
    assert layout.cpus * replicas <= 16


def test_a_placement_is_taken_once_and_a_successor_gets_the_one_left(machine, placements):
    layout = plan([RayNode(16, 0, machine)], "cpu", 2, None)
    first, _ = placements(layout)
    with pytest.raises(MlcspecError, match="already runs its 2 replicas"):
        placements(layout, 1)
    first.claim.close()
    assert placements(layout, 1)[0].cpus == first.cpus


def test_a_cpuset_and_a_quota_are_divided_too(machine, placements, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {4, 5, 6, 7})
    monkeypatch.setattr(cgroup, "cores", lambda: [2])
    assert Machine.here("cpu").places == 1
    taken = placements(plan([RayNode(2, 0, machine)], "cpu", 2, None))
    assert [(placement.cpus, placement.threads) for placement in taken] == [
        ({4, 5}, 1),
        ({6, 7}, 1),
    ]


def test_where_linux_describes_nothing_the_machine_is_one_node(machine, monkeypatch, tmp_path):
    monkeypatch.setattr(numa, "SYSTEM", tmp_path / "absent")
    (node,) = numa.nodes()
    assert (len(node.cores), node.memory_bytes) == (16, None)


def test_ray_nodes_on_one_machine_divide_it(machine, placements):
    layout = plan([RayNode(8, 0, machine)] * 2, "cpu", 2, None)
    assert layout.on_a_node == 1 and [placement.cpus for placement in placements(layout)] == SOCKETS


def test_replicas_spread_over_the_nodes_that_offer_cpus():
    nodes = [RayNode(cpus, 0, Machine(f"m{cpus}", 2, GIB)) for cpus in (0, 32, 64)]
    layout = plan(nodes, "cpu", 3, None)
    assert (layout.on_a_node, layout.cpus, layout.placements) == (2, 16, {"m32": 2, "m64": 2})
    assert plan(nodes, "cpu", 3, 4).cpus == 4
    assert plan(nodes, "cpu", None, None).replicas == 4
    assert 0.66 < plan([RayNode(2, 0, nodes[1].machine)], "cpu", 3, None).cpus <= 2 / 3


def test_each_replica_takes_a_gpu():
    nodes = [RayNode(8, gpus, Machine(f"m{gpus}", 1, GIB)) for gpus in (2, 4)]
    assert plan(nodes, "cuda", None, None).replicas == 6
    with pytest.raises(MlcspecError, match="that is 7, of 6"):
        plan(nodes, "cuda", 7, None)
    with pytest.raises(MlcspecError, match="--device cpu"):
        plan([], "cuda", None, None)


def test_an_engine_keeps_to_its_share_of_memory():
    folder, library = built()
    options = ModelFlags(model=folder, model_lib=library, device="cpu")
    with pytest.raises(MlcspecError, match="85% of 100 MiB free"):
        EngineCore(options, Share(100 << 20))
