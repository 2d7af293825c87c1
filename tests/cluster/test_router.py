"""The router and real replicas, with no Ray between them, so that a death comes when told."""

import asyncio
import json
import pickle
import shutil
from contextlib import aclosing, closing, contextmanager
from types import SimpleNamespace

import pytest
from image_files import image_host, image_url
from image_files import plain as plain_image

from crashing import CHAT, answer, replicas
from mlcspec import Engine
from mlcspec.cluster import relay
from mlcspec.cluster.relay import ReplicaLost
from mlcspec.cluster.replica import Replica
from mlcspec.cluster.router import Router
from mlcspec.engine.core import EngineCore
from mlcspec.engine.setup.options import EngineOptions
from mlcspec.server.catalog import Catalog, Entry
from mlcspec.server.registry import Registry
from serving import built, events, held, hosted, hosted_client, registry_of, wait_until
from support import VECTORS, edit_library
from tool_models import user

TEXT = "/v1/completions"
BODY = {"prompt": "Hi", "seed": 3, "max_tokens": 40, "ignore_eos": True, "frequency_penalty": 1}
BODY["speculative"] = False  # or an answer that the engine has seen ends in too few steps to die in


class Doomed:
    """Each request goes to the first replica, which dies after as many replies as `lives` says."""

    def __init__(self, members, lives):
        self.members, self.lives, self.sent = members, list(lives), []

    async def send(self, routed):
        if not self.members:
            await asyncio.Event().wait()
        self.sent.append(copied(routed))
        life = self.lives.pop(0) if self.lives else -1
        async with aclosing(self.members[0].run(self.sent[-1])) as replies:
            while life:
                life -= 1
                yield copied(await anext(replies))
        self.members.pop(0)
        raise ReplicaLost

    async def model_info(self, name):
        return copied(await self.members[0].model_info(name))

    async def reports(self):
        return [copied(member.report()) for member in self.members]


def copied(message):
    return pickle.loads(pickle.dumps(message))


@pytest.fixture(scope="module")
def engine():
    folder, library = built()
    with Engine(folder, "cpu", model_lib=library, overrides="threads=1") as engine:
        yield engine


@pytest.fixture(autouse=True)
def every_step(monkeypatch):
    monkeypatch.setattr(relay, "STREAM_GAP_S", 1e-9)
    monkeypatch.setattr(relay, "WHOLE_GAP_S", 1e-9)
    monkeypatch.setattr(relay, "STEPS_A_SECOND", 1e12)


@contextmanager
def router(engine, *lives, count=3, **settings):
    registry = registry_of(engine)
    members = [Replica(registry, f"r{index}", "node") for index in range(count)]
    pool, client = Doomed(members, lives), Router(registry.catalog)
    client.connect(pool, copied(members[0].details(engine.core).info))
    with hosted_client(client, **settings) as server:
        yield server, pool


@pytest.mark.parametrize("life", [0, 1, 9], ids=["unadmitted", "before a token", "under way"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_death_changes_no_answer(engine, life, stream):
    body = BODY | {"prompt": ["Hi", "Ho"], "n": 2, "echo": True, "logprobs": 1, "stream": stream}
    with hosted(engine) as plain:
        expected = answer(plain, TEXT, body)
    with router(engine, life) as (server, pool):
        assert answer(server, TEXT, body) == expected
        metrics = server.metrics()
    kept = sum(len(output.token_ids) for output in pool.sent[1].so_far.values())
    assert kept >= life - 1
    assert (metrics["completion_tokens_sum"], metrics["finished_requests_sum"]) == (160, 4)
    assert (metrics["resumed_requests_sum"], metrics["replicas"]) == (1, 2)


@pytest.mark.faults
def test_a_picture_is_fetched_once_and_outlives_its_replica():
    model, options = VECTORS.parent / "towers/gemma3", {"quantization": "q0f32"}
    with (
        image_host({"/a": plain_image("red")}) as host,
        Engine(model, "cpu", allowed_media_domains=host.name, **options) as engine,
    ):
        body = BODY | {"messages": [user([image_url(f"{host.url}/a")])], "stream": True}
        with hosted(engine) as plain:
            expected = answer(plain, CHAT, body)
        with router(engine, 5) as (server, pool):
            assert answer(server, CHAT, body) == expected
        assert pool.sent[1].so_far and pool.sent[1].images and host.connections == 2


def test_a_request_with_no_seed_keeps_the_one_it_began_with(engine):
    body = {"messages": [user("Hi")], "max_tokens": 40, "ignore_eos": True, "speculative": False}
    with router(engine, 9) as (server, _):
        first = json.loads(server.fetch(CHAT, body).text)
        extra = first["usage"]["extra"]
        again = json.loads(server.fetch(CHAT, body | {"seed": extra["seed"]}).text)
    assert again["choices"] == first["choices"]
    assert 0 < extra["ttft_s"] < extra["end_to_end_latency_s"]


def test_every_replica_gets_the_callers_salt(engine):
    with router(engine, 9) as (server, pool):
        for key in ("one", "two"):
            assert server.fetch(TEXT, BODY, headers={"x-api-key": key}).status == 200
    first, resumed, other = (routed.job.sampling.cache_salt for routed in pool.sent)
    assert first == resumed != other


def test_a_request_that_two_replicas_died_of_goes_no_further(engine):
    with router(engine, 5, 5) as (server, pool):
        refusal = server.fetch(TEXT, BODY)
        assert (refusal.status, refusal.getheader("X-Should-Retry")) == (500, "false")
        assert "2 replicas have died" in refusal.text and len(pool.sent) == 2
        assert server.fetch(TEXT, BODY).status == 200


def test_a_stream_is_not_carried_on_by_a_replica_that_may_round_differently(engine):
    with router(engine, 5) as (server, pool):
        pool.members[1].details(engine.core).fingerprint = "another"
        *chunks, last = events(server.fetch(TEXT, BODY | {"stream": True}).text)
    assert len(chunks) == 4 and "same weights and library" in last["error"]["message"]


def test_what_no_client_has_seen_starts_over_on_any_replica(engine):
    with router(engine, 5) as (server, pool):
        pool.members[1].details(engine.core).fingerprint = "another"
        assert answer(server, TEXT, BODY) == answer(server, TEXT, BODY)
        assert not pool.sent[1].so_far


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
def test_the_other_apis_carry_on_too(engine, path):
    def streamed():
        body = BODY | {"messages": [user("Hi")], "input": "Hi", "prompt": None, "stream": True}
        sent = events(server.fetch(path, body).text)
        deltas = (event["delta"] for event in sent if "delta" in event)
        text = "".join(d if isinstance(d, str) else d.get("text", "") for d in deltas)
        return text, sent[-1]["type"]

    with router(engine, 9) as (server, pool):
        first = streamed()
        assert first[0] and first == streamed() and pool.sent[1].so_far


def test_a_fingerprint_follows_the_weights_and_the_library(engine, tmp_path):
    core = engine.core

    def changed(**changes):
        return EngineCore.fingerprint(SimpleNamespace(**vars(core) | changes))

    folder = shutil.copytree(core.folder, tmp_path / "copy")
    assert changed(folder=folder, name="elsewhere", context_size=9) == core.fingerprint()
    data = bytearray((folder / "weights.safetensors").read_bytes())
    data[-1] ^= 1
    (folder / "weights.safetensors").write_bytes(data)
    assert changed(folder=folder) != core.fingerprint()
    library = edit_library(core.library, b"mlcspec_attach", b"mlcspec_attack", tmp_path / "a.so")
    assert changed(library=library) != core.fingerprint()


def test_a_replica_with_another_tokenizer_refuses(engine):
    with router(engine) as (server, pool):
        pool.members[0].details(engine.core).vocabulary = "another"
        refusal = server.fetch(TEXT, BODY)
    assert refusal.status == 503 and "has another tokenizer" in refusal.text


def test_steps_grow_longer_while_the_router_is_crowded(engine, monkeypatch):
    monkeypatch.setattr(relay, "STEPS_A_SECOND", 2)
    with router(engine) as (server, pool):
        for n in (8, 1):
            sent = events(server.fetch(TEXT, BODY | {"n": n, "stream": True}).text)
            assert len(sent) < 10 * n
            server.wait_until_idle()
    assert [routed.gap_s for routed in pool.sent] == [4, 0.5]


def test_a_refusal_keeps_its_status_and_code(engine):
    with router(engine) as (server, _):
        refusal = server.fetch(TEXT, {"prompt": [40] * 256, "stream": True})
    error = json.loads(refusal.text)["error"]
    assert refusal.status == 400
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")


@pytest.mark.parametrize("stream", [False, True])
def test_replicas_are_listed_behind_the_key_and_a_disconnect_frees_them(engine, stream):
    def running():
        return [each["running_requests"] for each in replicas(server)]

    with router(engine, count=2, api_keys=["unused"]) as (server, _), held(engine):
        assert server.fetch("/replicas", headers={}).status == 401
        with closing(server.send(TEXT, BODY | {"stream": stream})):
            wait_until(lambda: running() == [1, 0])
        wait_until(lambda: running() == [0, 0])


def test_with_no_replica_health_fails_and_totals_stay(engine, monkeypatch):
    monkeypatch.setattr(relay, "PATIENCE_S", 0.5)
    with router(engine, count=2) as (server, pool):
        server.fetch(TEXT, BODY)
        before, stats = server.metrics(), engine.core.stats
        assert before["decode_tokens_sum"] == 2 * stats.decode_tokens  # both report this engine
        assert before["kv_capacity_tokens"] == 2 * stats.kv_capacity
        pool.members.clear()
        after = server.metrics()
        assert after["decode_tokens_sum"] == before["decode_tokens_sum"]
        assert after["kv_capacity_tokens"] == 0
        assert server.fetch("/health").status == server.fetch(TEXT, BODY).status == 503


def test_each_model_is_routed_by_name_and_a_death_changes_no_vector(engine):
    encoder = EngineOptions(model=built("../encoders/bert")[0], device="cpu")
    catalog = Catalog(
        [
            Entry(engine.core.options, ("chat",)),
            Entry(encoder, ("bert",)),
            Entry(encoder.replace(model="./missing"), ("missing",)),
        ]
    )
    body = {"model": "bert", "input": ["a cat", "two dogs"]}
    with closing(Registry(catalog)) as registry:
        members = [Replica(registry, f"r{index}", "node") for index in range(2)]
        pool, client = Doomed(members, [1]), Router(catalog)
        with hosted_client(client) as server:
            assert server.fetch("/health").status == 503
            with closing(server.send("/v1/embeddings", body)) as early:
                client.connect(pool, members[0].details(registry.start()).info)
                first = json.load(early.getresponse())
            assert first["data"] and first == json.loads(server.fetch("/v1/embeddings", body).text)
            assert json.loads(server.fetch(TEXT, BODY | {"model": "chat"}).text)["model"] == "chat"
            refusal = server.fetch(TEXT, BODY | {"model": "missing"})
            assert refusal.status == 503 and "does not exist" in refusal.text
            metrics = server.metrics("bert")
    assert [routed.model for routed in pool.sent] == ["bert", "bert", "bert", "chat"]
    assert (metrics["finished_requests_total"], metrics["resumed_requests_total"]) == (2, 1)
