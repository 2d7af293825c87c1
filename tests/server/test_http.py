"""Guards, metrics and shutdown of a real server process."""

import http.client
import json
import signal
import socket

import pytest

from serving import events, model_flags, serve, wait_until

SHORT = {"prompt": "Hi", "max_tokens": 4}
LONG = {"prompt": "Hi", "max_tokens": 100, "ignore_eos": True, "seed": 1}


def test_the_model_is_listed(server):
    (model,) = server.client.models.list()
    assert server.client.models.retrieve(model.id) == model
    assert server.client.completions.create(model="any", **SHORT).model == model.id


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer sésame", "sesame"])
def test_the_key_guards_all_but_health_and_the_page(server, header):
    headers = {"Authorization": header} if header else {}
    assert {server.fetch(path, headers=headers).status for path in ("/health", "/")} == {200}
    routes = {"/v1/models": None, "/metrics": None, "/v1/completions": SHORT, "/unknown": None}
    for path, body in (routes | {"/debug/reset_engine": {}}).items():
        refusal = server.fetch(path, body, headers=headers)
        assert (refusal.status, json.loads(refusal.text)["error"]["code"]) == (
            401,
            "invalid_api_key",
        )


@pytest.mark.parametrize(
    ("origin", "allowed"), [("https://app.example", True), ("https://other.example", False)]
)
def test_only_listed_origins_pass_a_preflight(server, origin, allowed):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    reply = server.fetch("/v1/completions", method="OPTIONS", headers=headers)
    assert reply.getheader("Access-Control-Allow-Origin") == (origin if allowed else None)
    assert reply.status == (200 if allowed else 400)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1", "Host": "localhost:2"}, 403),
        ({"Origin": "https://app.example.other.example"}, 403),
        ({"Origin": "https://app.example"}, 200),
        ({"Origin": "http://localhost:2", "Host": "localhost:2"}, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "localhost.other.example:80"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Host": "[::"}, 403),
        ({"Host": "LocalHost.:80"}, 200),
        ({"Host": "[::1]:80"}, 200),
        ({"Host": "proxy.example:443"}, 200),
    ],
    ids=str,
)
def test_pages_of_other_origins_cannot_call(server, headers, status):
    reply = server.fetch("/v1/completions", SHORT, headers=headers | {"x-api-key": server.key})
    assert reply.status == status


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/completions", b"{", 400, "not valid JSON"),
        ("/v1/completions", b"\xff", 400, "not valid JSON"),
        ("/v1/completions", b"[" * 5000, 400, "not valid JSON"),
        ("/v1/completions", b"[]", 400, "JSON object"),
        ("/v1/completions", b'{"prompt": "a", "top_p": NaN}', 400, "top_p"),
        ("/v1/completions", rb'{"prompt": "\ud83d"}', 400, "surrogate"),
        ("/v1/completions", SHORT | {"best_of": 3}, 400, "best_of"),
        ("/v1/completions", {"prompt": "a" * 20000}, 413, "20000 bytes"),
        ("/v1/completions", None, 405, "Not Allowed"),
        ("/v1/moderations", {}, 404, "/v1/chat/completions"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_have_openais_shape(server, path, body, status, words):
    reply = server.fetch(path, body)
    error = json.loads(reply.text)["error"]
    assert (reply.status, list(error)) == (status, ["message", "type", "param", "code"])
    assert words in error["message"]


def test_a_body_saved_with_a_byte_order_mark(server):
    reply = server.fetch("/v1/completions", json.dumps(SHORT).encode("utf-8-sig"))
    assert reply.status == 200


def test_metrics_follow_the_requests(server):
    server.wait_until_idle()
    before = server.metrics()
    extra = json.loads(server.fetch("/v1/completions", LONG).text)["usage"]["extra"]
    server.wait_until_idle()
    after = server.metrics()

    def growth(name):
        return after[name] - before.get(name, 0)

    assert (
        growth("completion_tokens_sum") == after["last_finished_request_completion_tokens"] == 100
    )
    assert growth("verify_rounds_sum") == extra["verify_rounds"]
    assert growth("ttft_seconds_sum") == pytest.approx(extra["ttft_s"])
    accepted = [growth(("spec_decode_accept_count", step)) for step in "123"]
    assert sum(accepted) == extra["accepted_tokens"]
    assert after["spec_decode_accept_prob_accept_prob", "0"] == 1
    assert 0 < after["spec_decode_accept_rate_accept_rate", "1"] < 1
    assert 1 < after["tokens_per_round"] < 4
    assert 0 < after["kv_cached_tokens"] <= after["kv_capacity_tokens"]
    dump = json.loads(server.fetch("/debug/dump_engine_metrics", {}).text)
    assert dump["completion_tokens_sum"] == after["completion_tokens_sum"]


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def test_sigterm_lets_requests_finish_and_a_second_ends_them():
    with serve(*model_flags("max_num_sequence=1")) as server:
        reply = server.fetch("/v1/models", headers={"Origin": "https://app.example"})
        assert (reply.status, reply.getheader("Access-Control-Allow-Origin")) == (403, None)
        assert server.fetch("/debug/reset_engine", {}).status == 404

        stream = LONG | {"stream": True}
        first = server.send("/v1/completions", stream | {"n": 4}).getresponse()
        batch = {"prompt": ["Hi"] * 7, "n": 128, "max_tokens": 250}
        endless = server.send("/v1/completions", stream | batch).getresponse()
        server.process.send_signal(signal.SIGTERM)
        reasons = [event["choices"][0]["finish_reason"] for event in events(first.read().decode())]
        assert reasons.count("length") == 4
        wait_until(lambda: refuses_connections(server))
        assert server.process.poll() is None

        server.process.send_signal(signal.SIGTERM)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            endless.read()
        assert server.process.wait(60) == 0
