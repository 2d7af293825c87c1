"""What the server remembers of one caller's text is never used for another."""

import http.client
import json
import os
import socket
import subprocess
import sys
from contextlib import closing
from ipaddress import ip_address
from types import SimpleNamespace

import pytest

from mlcspec.host.sockets import socket_owner
from mlcspec.server import callers
from mlcspec.server.apis import APIS
from mlcspec.server.callers import Peer
from mlcspec.server.engine_client import LocalClient
from mlcspec.text.grammars import trial
from serving import PATIENCE_S, hosted, hosted_client, registry_of

TEXT = "/v1/completions"
HELLO = [{"role": "user", "content": "Hi"}]
BODIES = {
    TEXT: {"prompt": "Hi", "max_tokens": 1},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
}
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a socket away")
OTHERS = [
    pytest.param({"key": "bob"}, id="key"),
    pytest.param({"address": "127.0.0.2"}, id="address"),
    pytest.param({"uid": 4321}, id="user", marks=as_root),
    pytest.param({"cache_salt": "other"}, id="salt"),
    pytest.param({"headers": {"X-Forwarded-For": "192.0.2.7"}}, id="behind a proxy"),
]


def call(server, path, body, key="alice", address="127.0.0.1", uid=None, headers=None, **fields):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.sock = socket.create_connection(
            ("127.0.0.1", server.port), PATIENCE_S, (address, 0)
        )
        if uid:
            os.fchown(connection.sock.fileno(), uid, -1)
        headers = {"Authorization": f"Bearer {key}"} | (headers or {})
        connection.request("POST", path, json.dumps(body | fields), headers)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return json.load(response)


def cached(server, prompt, **caller):
    usage = call(server, TEXT, {"prompt": prompt, "max_tokens": 1}, **caller)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


class Recording(LocalClient):
    async def open(self, name, lease):
        model = await super().open(name, lease)

        def run(job):
            self.salt = job.sampling.cache_salt
            return model.run(job)

        return SimpleNamespace(model=model.model, run=run)


@pytest.fixture(scope="module")
def client(engine):
    return Recording(registry_of(engine))


@pytest.fixture(scope="module")
def server(client):
    with hosted_client(client, api_keys=["alice", "bob"], enable_debug=True) as server:
        server.key = "bob"
        yield server


@pytest.fixture
def salt(server, client):
    def salt(path=TEXT, **caller):
        call(server, path, BODIES[path], **caller)
        return client.salt

    return salt


@pytest.mark.parametrize("other", OTHERS)
def test_a_pin_cannot_be_read_from_the_cache(engine, server, other):
    def hits(**caller):
        return [cached(server, f"My PIN is {digit}?", **caller) for digit in range(10)]

    engine.core.reset()
    alone = hits(**other)
    engine.core.reset()
    cached(server, "My PIN is 73914628.")
    assert hits(**other) == alone
    own = hits()
    assert own[7] > max(own[:7] + own[8:])


@pytest.mark.parametrize("path", [TEXT, "/v1/chat/completions"])
def test_a_schema_is_as_slow_to_prepare_as_if_nobody_else_had_sent_it(server, monkeypatch, path):
    trials, run = [], trial._run
    monkeypatch.setattr(trial, "_run", lambda *task: trials.append(task) or run(*task))
    counts = []
    for key in ("alice", "alice", "bob"):
        call(server, path, BODIES[path], key, guided_json={"const": f"secret for {path}"})
        counts.append(len(trials))
    assert counts == [1, 1, 2]


@pytest.mark.parametrize("other", OTHERS)
def test_every_route_tells_callers_apart(salt, other):
    (ours,), (theirs,) = ({salt(path, **caller) for path in APIS} for caller in ({}, other))
    assert ours != theirs


def test_headers_cannot_claim_anothers_identity(salt):
    claims = {"X-Forwarded-For": "127.0.0.2", "X-Real-IP": "127.0.0.2"}
    assert salt(headers=claims) != salt(address="127.0.0.2")
    assert salt(key="bob", cache_salt=salt()) != salt()
    assert salt(key="wrong", headers={"x-api-key": "bob"}) == salt(key="bob")
    # A proxy appends the address that it sees to what the client claimed.
    honest, forged = ({"X-Forwarded-For": chain} for chain in ("192.0.2.7", "192.0.2.7, 192.0.2.8"))
    assert salt(headers=honest) != salt(headers=forged)


def test_keys_tell_callers_apart_where_none_is_needed(client):
    with hosted_client(client) as server:
        salts = [call(server, TEXT, BODIES[TEXT], key=key) and client.salt for key in "aba"]
    assert salts[0] == salts[2] != salts[1]


@pytest.mark.faults
def test_a_salt_is_the_same_in_another_process(salt):
    program = """
from types import SimpleNamespace
from mlcspec.api.job import Job
from mlcspec.engine.types import Sampling
from mlcspec.server.callers import salted
import os
peer = SimpleNamespace(identity=("localhost", os.geteuid()))
scope = {"headers": [(b"x-api-key", b"alice")], "state": {"peer": peer}}
print(salted(Job([[1]], Sampling()), scope, []).sampling.cache_salt)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == salt()


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
def test_loopback_is_one_place_in_either_version(host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.socket(family)
        listener.bind((host, 0))
    except OSError:
        pytest.skip("no IPv6")
    with listener:
        listener.listen()
        with socket.create_connection(listener.getsockname()[:2]) as client:
            peer = Peer(client.getsockname(), client.getpeername())
            assert peer.identity == ("localhost", os.geteuid())


def test_only_an_open_connection_has_an_owner():
    def ends(*addresses):
        return [(ip_address(host), port) for host, port in addresses]

    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        connected = ends(client.getsockname(), client.getpeername())
        with client:
            assert socket_owner(*connected) == os.geteuid()
        assert socket_owner(*connected) is None
        assert socket_owner(*ends(listener.getsockname(), ("127.0.0.1", 1))) is None


def test_an_unknown_local_user_shares_with_nobody(monkeypatch):
    def identities(theirs, ours):
        return {Peer((theirs, port), (ours, 8000)).identity for port in (1, 1, 2)}

    monkeypatch.setattr(callers, "socket_owner", lambda *ends: None)
    for local in ("127.0.0.1", "127.0.0.2", "192.0.2.1"):
        assert len(identities(local, local)) == 3
    assert identities("192.0.2.7", "192.0.2.1") == {("192.0.2.7", None)}


def test_the_user_is_looked_up_once_for_a_connection(engine, monkeypatch):
    lookups = []
    monkeypatch.setattr(callers, "socket_owner", lambda *ends: lookups.append(ends) or 7)
    with hosted(engine) as server:
        for _ in range(3):
            server.client.completions.create(model="any", **BODIES[TEXT])
    assert len(lookups) == 1


def test_metrics_and_debug_routes_hold_only_counts(server):
    call(server, TEXT, {"prompt": "Sesame", "max_tokens": 2, "seed": 73914628}, cache_salt="Pepper")
    for reply in (server.fetch("/metrics"), server.fetch("/debug/dump_engine_metrics", {})):
        assert "prompt_tokens_sum" in reply.text
        assert not [word for word in ("Sesame", "Pepper", "alice", "seed") if word in reply.text]
