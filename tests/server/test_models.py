"""Several models behind one port. scripts/checks/check_service does the same with real ones."""

import json
import logging
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

from mlcspec.engine.core import EngineCore
from mlcspec.engine.setup.limits import DEFAULT_UTILIZATION, RESERVE_BYTES
from mlcspec.engine.setup.options import EngineOptions
from mlcspec.errors import ModelLoadError
from mlcspec.log import report_progress
from mlcspec.server import registry as registry_module
from mlcspec.server.catalog import Catalog, Entry
from mlcspec.server.registry import Registry
from serving import PATIENCE_S, built, service, wait_until

TEXT = "/v1/completions"
BODY = {"prompt": "Hi", "max_tokens": 6, "seed": 1, "logprobs": 0, "ignore_eos": True}


def entry(*names, quantization="q0f32", folder=None):
    model, library = built(quantization=quantization)
    quick = {"device": "cpu", "speculative_mode": "disable", "overrides": "threads=1"}
    return Entry(EngineOptions(model=folder or model, model_lib=library, **quick), names)


def room_for(models):
    """A tiny model needs little besides the fixed reserve."""
    return int((models + 0.5) * RESERVE_BYTES / DEFAULT_UTILIZATION)


def ask(server, model, **fields):
    reply = server.fetch(TEXT, BODY | fields | {"model": model})
    return reply.status, json.loads(reply.text)


def loaded(registry):
    return sorted(core.name for core in registry.cores())


def test_a_name_chooses_the_model_and_reaches_no_other():
    with service(entry("a", "gpt-4"), entry("b", quantization="q4f16_1")) as (server, registry):
        cards = [(m.id, m.max_model_len, m.task) for m in server.client.models.list()]
        assert cards == [(name, 256, "generate") for name in ("a", "gpt-4", "b")]
        assert server.client.models.retrieve("gpt-4").id == "gpt-4"
        assert loaded(registry) == ["a"]

        replies = [ask(server, name)[1] for name in ("gpt-4", None, "b")]
        assert [reply["model"] for reply in replies] == ["a", "a", "b"]
        assert replies[0]["choices"] == replies[1]["choices"] != replies[2]["choices"]

        status, refusal = ask(server, built()[0])  # a real folder, and even that of a
        assert (status, refusal["error"]["code"]) == (404, "model_not_found")
        assert "This server has a, gpt-4, b." in refusal["error"]["message"]
        chat = {"model": "c", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
        assert "not_found_error" in server.fetch("/v1/messages", chat).text
        assert server.fetch("/v1/models/c").status == server.fetch("/tokenize", chat).status == 404

        assert [server.metrics(m)["finished_requests_total"] for m in ("a", "b")] == [2, 1]
        assert server.metrics("")["http_requests_total", TEXT, "404"] == 1
        dumped = server.fetch("/debug/dump_engine_metrics?model=b", {})
        assert json.loads(dumped.text)["finished_requests_sum"] == 1


def test_with_one_model_any_name_is_answered_and_logged_once(caplog):
    catalog = Catalog([entry("a")])
    with caplog.at_level(logging.INFO, "mlcspec"):
        assert {catalog.find(name).name for name in ("x\ny", "a", "x\ny", None, "")} == {"a"}
    assert caplog.messages == [r"Requests for the model 'x\ny' are answered by a."]


def test_the_least_recently_used_idle_model_leaves_and_is_freed():
    with service(*map(entry, "abc"), most_bytes=room_for(2)) as (server, registry):
        for name in "ba":
            ask(server, name)
        (b,) = (core for core in registry.cores() if core.name == "b")
        weights = weakref.ref(b.worker.call(lambda loop: loop.target.library))
        ask(server, "c")
        assert loaded(registry) == ["a", "c"] and weights() is None
        with registry.using("a"):  # now the older, but busy
            ask(server, "b")
        assert loaded(registry) == ["a", "b"]
        b, c = server.metrics("b"), server.metrics("c")
        assert (b["model_loaded"], b["model_loads_total"], b["finished_requests_sum"]) == (1, 2, 2)
        assert (c["model_loaded"], c["kv_capacity_tokens"], c["finished_requests_sum"]) == (0, 0, 1)


def test_idle_models_leave_for_a_tower_and_later_loads_count_it():
    with service(*map(entry, "abc"), most_bytes=room_for(3)) as (server, registry):
        for name in "bc":
            ask(server, name)
        with registry.using("a") as a, registry.using("b"):
            share = registry_module._LoadsShare(registry, load := registry._current["a"])
            share.reserve(a.result().device, load.size)
            for size, staying in ((0, "abc"), (RESERVE_BYTES, "ab"), (2 * RESERVE_BYTES, "ab")):
                share.reserve_extra(a.result().device, size)
                assert loaded(registry) == [*staying]
        with registry.using("b"):
            ask(server, "c")
        assert loaded(registry) == ["b", "c"]


def test_a_model_keeps_its_answers_while_others_come_and_go(device):
    options = EngineOptions(model=built()[0], device=device, overrides="spec_draft_length=1")
    entries = (Entry(options, (name,)) for name in "abc")
    with service(*entries, most_bytes=room_for(2)) as (server, registry), registry.using("a"):
        alone = ask(server, "a")[1]["choices"]
        with ThreadPoolExecutor(4) as clients:
            replies = [*clients.map(lambda name: ask(server, name)[1]["choices"], "baca")]
        assert [*replies, ask(server, "a")[1]["choices"]] == [alone] * 5
        assert len(loaded(registry)) == 2


def test_a_busy_model_finishes_its_requests_and_cannot_keep_another_out():
    entries = entry("a"), entry("b", quantization="q4f16_1")
    with service(*entries, most_bytes=room_for(1)) as (server, registry):
        alone = ask(server, "a")[1]["choices"]
        with ThreadPoolExecutor(2) as clients:
            with registry.using("a") as busy:
                other = clients.submit(ask, server, "b")
                wait_until(lambda: registry._current["a"].drained)
                again = clients.submit(ask, server, "a")
                wait_until(lambda: server.metrics()["queue_size"] == 2)
                assert busy.result().alive and loaded(registry) == ["a"]
                assert server.fetch("/health").status == 200
            assert other.result()[1]["choices"] != again.result()[1]["choices"] == alone
        assert not busy.result().alive and loaded(registry) == ["a"]


@pytest.mark.faults
def test_of_two_busy_models_the_first_to_be_idle_leaves():
    with service(*map(entry, "abc"), most_bytes=room_for(2)) as (server, registry):
        ask(server, "b")
        with ThreadPoolExecutor(2) as clients, registry.using("a"):
            with registry.using("b"):
                third = clients.submit(ask, server, "c")
                wait_until(lambda: registry._current["a"].drained)
                held_back = clients.submit(ask, server, "a")
                wait_until(lambda: server.metrics()["queue_size"] == 2)
            assert third.result()[0] == held_back.result()[0] == 200
        assert loaded(registry) == ["a", "c"] and server.metrics("a")["model_loads_total"] == 1


def test_a_small_model_stays_if_its_leaving_would_not_help():
    idle = partial(SimpleNamespace, loaded=True, users=0, drained=None)
    small, large = idle(size=1, used_at=1), idle(size=10, used_at=2)
    chosen = [registry_module._to_leave([small, large], room) for room in (11, 10, 5, -1)]
    assert chosen == [[], [small], [large], [small, large]]


@pytest.mark.faults
def test_a_damaged_or_missing_model_fails_only_its_own_requests(tmp_path, monkeypatch):
    folder = shutil.copytree(built()[0], tmp_path / "cut")
    weights = (folder / "weights.safetensors").read_bytes()
    (folder / "weights.safetensors").write_bytes(weights[:-100])
    entries = entry("cut", folder=folder), entry("gone", folder=tmp_path / "gone"), entry("sound")
    with service(*entries) as (server, _):
        assert server.fetch("/health").status == 200
        for name, cause in {"cut": "weights.safetensors", "gone": "does not exist"}.items():
            status, reply = ask(server, name, stream=True)
            assert (status, reply["error"]["code"]) == (503, "model_unavailable")
            assert f"{name} cannot be loaded" in reply["error"]["message"]
            assert cause in reply["error"]["message"]
        assert [m.max_model_len for m in server.client.models.list()] == [256, None, 256]

        (folder / "weights.safetensors").write_bytes(weights)
        monkeypatch.setattr(registry_module, "RETRY_S", 0)
        assert ask(server, "cut")[1]["choices"] == ask(server, "sound")[1]["choices"]
    with pytest.raises(ModelLoadError, match="None of the models"):
        Registry(Catalog([entries[1], entry("too", folder=tmp_path / "too")])).start()


def test_health_gives_the_progress_and_an_early_request_waits():
    go_on = threading.Event()

    def slowly(*arguments):
        report_progress("calibrating", 3, 30)
        assert go_on.wait(PATIENCE_S)
        return EngineCore(*arguments)

    def health():
        reply = server.fetch("/health")
        return reply.status, json.loads(reply.text)

    with (
        service(entry("a"), start=False, open_core=slowly) as (server, registry),
        ThreadPoolExecutor(2) as threads,
    ):
        early, _ = threads.submit(ask, server, "a"), threads.submit(registry.start)
        wait_until(lambda: health()[1]["progress"]["done"] and server.metrics()["queue_size"])
        status, report = health()
        assert (status, report["status"]) == (503, "loading")
        assert report["progress"].items() >= {"step": "calibrating", "done": 3, "total": 30}.items()
        with closing(server.send(TEXT, BODY)):  # one that gives up must not end the others' wait
            wait_until(lambda: server.metrics()["queue_size"] == 2)
        wait_until(lambda: server.metrics()["queue_size"] == 1)
        go_on.set()
        assert early.result()[0] == 200 and health() == (200, {"status": "ok"})
