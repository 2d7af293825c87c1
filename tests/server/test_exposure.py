"""Which keys and names `serve` settles on. Whatever --host says, only loopback is bound."""

import socket

import pytest

from mlcspec.cli import main, serve
from mlcspec.server.address import reserve
from serving import hosted


@pytest.fixture
def started(monkeypatch):
    """Runs the command as far as its settings, which it returns. None: it loaded no model."""
    found = []

    def start(*flags):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ending:
            patch.setattr(serve, "reserve", lambda host, port: reserve("127.0.0.1", 0))
            for runner in ("_run_here", "_run_replicas"):
                patch.setattr(serve, runner, lambda _, __, settings, ___: found.append(settings))
            main(["serve", "model", *flags])
        assert bool(ending.value.code) != bool(found)
        return found[-1] if found else None

    monkeypatch.delenv("MLCSPEC_API_KEY", raising=False)
    return start


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1"])
@pytest.mark.parametrize("more", [[], ["--replicas", "2"], ["--allow-hosts", "a.example"]])
def test_other_machines_need_a_key(started, capsys, host, more):
    assert started("--host", host, *more) is None
    message = capsys.readouterr().err
    assert "--api-key KEY" in message and "--no-api-key" in message


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "localhost", "::1"])
def test_this_machine_needs_none(started, host):
    assert started("--host", host).api_keys == []


def test_a_key_is_not_dropped_by_the_flag_for_none(started, capsys):
    assert started("--api-key", "a", "--no-api-key") is None
    assert "contradicts" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variable", "flags", "keys"),
    [
        ("two words, one key", [], ["two words, one key"]),
        ("a\r\n\nb\n", [], ["a", "b"]),
        ("unread", ["--api-key", "a", "--api-key", "b"], ["a", "b"]),
    ],
)
def test_there_may_be_several_keys(started, monkeypatch, variable, flags, keys):
    monkeypatch.setenv("MLCSPEC_API_KEY", variable)
    assert started("--host", "0.0.0.0", *flags).api_keys == keys


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        (["--no-api-key"], 403),
        (["--no-api-key", "--allow-hosts", f"other.example,{socket.gethostname()}"], 200),
        (["--api-key", "a"], 200),
    ],
)
def test_with_no_key_the_host_is_still_checked(started, engine, flags, status):
    settings = started("--host", "0.0.0.0", *flags)
    with hosted(engine, **vars(settings)) as server:
        names = ("other.example", socket.gethostname(), "192.0.2.1:8000")
        replies = [server.fetch("/health", headers={"Host": name}) for name in names]
    assert [reply.status for reply in replies] == [status, 200, 200]
