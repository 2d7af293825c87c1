"""One short life of a server on a private Ray. scripts/checks/check_cluster has the long cases."""

import json
import os
import re
import stat
from contextlib import closing
from ipaddress import ip_address

import psutil
import pytest

from crashing import (
    CHAT,
    LONG_REQUESTS,
    answer,
    descendants,
    interrupted,
    is_running,
    replicas,
    serve_replicas,
    tiny_model,
    wait_for_replicas,
)
from mlcspec import Engine
from serving import built, events, hosted, wait_until

pytestmark = pytest.mark.cluster

STREAM = LONG_REQUESTS["a seeded, penalised stream"]


def check_private(server):
    processes = descendants(server)
    commands = [" ".join(process.cmdline()) for process in processes]
    assert any("gcs_server" in command for command in commands)
    assert not any("dashboard/dashboard.py" in command for command in commands)
    (folder,) = set(re.findall(r"(/[^ =]*/mlcspec-\w+)/ray/session", " ".join(commands)))
    assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700
    for process in [psutil.Process(server.process.pid), *processes]:
        for connection in process.net_connections():
            for end in filter(None, (connection.laddr, connection.raddr)):
                address = ip_address(end.ip.removeprefix("::ffff:"))
                assert address.is_loopback, (process.cmdline(), connection)


def check_pinned(live):
    first, second = (set(psutil.Process(replica["pid"]).cpu_affinity()) for replica in live)
    assert (
        first.isdisjoint(second)
        or psutil.cpu_count(logical=False) < 2
        or len(os.sched_getaffinity(0)) < 2
    )


def check_conversations_return(server):
    def cached(prompt):
        reply = server.client.completions.create(model="any", prompt=prompt, max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached([topic] * 40) for topic in range(50, 56)] == [0] * 6
    assert [cached([topic] * 40 + [9]) for topic in (51, 53, 55, 54, 52, 50)] == [40] * 6


def check_second_model(server, encoder):
    assert [card.task for card in server.client.models.list()] == ["generate", "embed"]
    (row,) = server.client.embeddings.create(model=encoder, input="a cat").data
    with Engine(encoder, "cpu") as engine:
        assert row.embedding == engine.embed("a cat").tolist()
    wait_until(lambda: any('"Loaded"' in line and "bert" in line for line in server.log))
    assert all(json.loads(line) for line in server.log if '"Loaded"' in line)


def test_a_stream_outlives_its_replica(tmp_path):
    flags, (encoder, _) = tiny_model(tmp_path), built("../encoders/bert")
    with Engine(flags[0], "cpu", quantization="q0f32") as engine, hosted(engine) as plain:
        expected = answer(plain, CHAT, STREAM)

    flags += ["--served-model-name", "any", "--embedding-model", encoder]
    flags += ["--log-format", "json"]
    with serve_replicas(*flags, "--replicas", "2", "--api-key", "k", key="k") as server:
        first = replicas(server)
        assert [set(replica) for replica in first] == [
            {"id", "node", "pid", "running_requests"}
        ] * 2
        check_pinned(first)

        reply, pause_s = interrupted(server, STREAM)
        assert reply == expected and pause_s < 15
        assert server.metrics()["completion_tokens_sum"] == STREAM["max_tokens"]

        with closing(server.send(CHAT, STREAM)) as abandoned:
            abandoned.getresponse().readline()
        server.wait_until_idle()
        assert server.metrics()["decode_tokens_sum"] < 1.9 * STREAM["max_tokens"]
        refusal = server.fetch("/v1/completions", {"prompt": [40] * 2048})
        assert json.loads(refusal.text)["error"]["code"] == "context_length_exceeded"

        wait_for_replicas(server, 2)
        second = replicas(server)
        assert len({replica["pid"] for replica in first + second}) == 3
        check_pinned(second)
        check_private(server)
        check_conversations_return(server)
        check_second_model(server, encoder)

        started = descendants(server)
        with closing(server.send(CHAT, STREAM | {"max_tokens": 300})) as draining:
            response = draining.getresponse()
            server.process.terminate()
            assert events(response.read().decode())[-1]["choices"][0]["finish_reason"] == "length"
        server.process.wait()
        assert not any(map(is_running, started))
