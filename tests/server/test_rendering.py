"""A template's work is bounded, ends when its client leaves, and holds up nobody else."""

import asyncio
import enum
import json
import os
import shutil
import signal
import threading
import time
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from chat_templates import published_template
from mlcspec import AsyncMLCEngine, RequestError
from mlcspec.errors import ContextLengthError
from mlcspec.templates import Template, pool, worker
from mlcspec.templates.render import compiled, render
from mlcspec.text.prompts.capabilities import Capabilities
from serving import built, serve, wait_until
from support import VECTORS
from tool_models import user

CHAT, COUNT = "/v1/chat/completions", "/v1/messages/count_tokens"
ECHO = Template("echo", "{{ messages[0].content }}")


def letters(count):
    return [{"role": ("user", "assistant")[i % 2], "content": "a"} for i in range(count | 1)]


def deep_tool(zeros):
    default = [0] * zeros
    for _ in range(120):
        default = [default]
    parameters = {"type": "object", "properties": {"x": {"default": default}}}
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def rendered(source, messages=None, **variables):
    return render(Template("test", source), messages or [user("Hi")], variables)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(pool, "CPU_SECONDS", 0.2)


@pytest.mark.faults
@pytest.mark.parametrize(
    ("name", "messages", "variables"),
    [
        ("gemma4", letters(16_000), {}),
        ("smollm3", None, {"xml_tools": "a" * 2_000_000}),
        ("llama3_1", None, {"tools": [deep_tool(300_000)]}),
    ],
    ids=["gemma4", "smollm3", "llama3_1"],
)
def test_published_templates_are_stopped(impatient, name, messages, variables):
    source = published_template(name)
    with pytest.raises(RequestError, match="chat template needs over"):
        rendered(source, messages, **variables)
    assert "Hi" in rendered(source)


@pytest.mark.faults
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ n ** (n ** 2) }}", "seconds"),  # one operation, which no check could interrupt
        ("{{ 'a' * n ** 2 }}", "256 MiB"),
        ("{{ ([text] * n) | join }}", "256 MiB"),
        ("{{ text | replace('a', text) }}", "256 MiB"),
    ],
)
def test_any_template_is_stopped(impatient, source, words):
    with pytest.raises(RequestError, match=words):
        rendered(source, n=100_000, text="a" * 100_000)


def test_a_huge_prompt_stays_in_the_worker():
    with pytest.raises(ContextLengthError, match="characters"):
        rendered("{{ 'a' * n }}", n=worker.MOST_CHARACTERS + 1)


def test_a_requests_renders_share_its_time(impatient):
    with pool.RenderBudget().applied(), pytest.raises(RequestError, match="seconds"):
        for _ in range(1000):
            rendered("{% for _ in range(100000) %}{% endfor %}")


def test_a_chat_in_python_has_one_budget(engine, monkeypatch):
    budgets = []

    def prompt(messages, options, tags):
        budgets.extend(pool.RenderBudget.current() for _ in range(2))
        return "Hi", 0

    monkeypatch.setattr(engine.core.tokenizer.chat, "prompt", prompt)
    for _ in range(2):
        engine.tokenize([user("Hi")])
    assert budgets[0] is budgets[1] is not budgets[2]


def test_a_probe_neither_spends_a_requests_time_nor_gives_up_its_turn():
    turn = threading.BoundedSemaphore()  # releasing it would raise
    with pool.RenderBudget(held=turn, spent_s=pool.CPU_SECONDS).applied():
        template = Template("test", published_template("qwen3"))
        assert Capabilities(template, {}, (), has_tools=True).prints_calls


def test_a_job_that_overruns_a_quick_worker_gets_a_patient_one(monkeypatch):
    lent, borrow = [], pool._pool.borrowed

    def quick_first(overran_s, budget):
        lent.append(overran_s)
        return borrow(overran_s, budget) if overran_s else closing(quick)

    quick = pool._WorkerProcess(0.001)
    quick.close = quick.stop
    monkeypatch.setattr(pool._pool, "borrowed", quick_first)
    source = "{% for i in range(10) %}{% for _ in range(100000) %}{% endfor %}{{ i }}{% endfor %}"
    assert rendered(source) == "0123456789"
    assert lent == [0, 0.001]


def workers(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error):
            found += [child] * (worker.__name__ in child.cmdline())
    return found


@pytest.mark.faults
def test_a_worker_that_died_is_replaced():
    assert render(ECHO, [user("one")], {}) == "one"
    for process in workers():
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    assert render(ECHO, [user("two \ud83d")], {}) == "two \ud83d"


def test_a_forked_process_has_workers_of_its_own():
    render(ECHO, [user("parent")], {})
    if not (child := os.fork()):
        try:
            os._exit(int(render(ECHO, [user("child")], {}) != "child" or len(workers()) != 1))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert render(ECHO, [user("parent")], {}) == "parent"


def test_a_role_may_be_the_callers_own_enum():
    class Role(enum.StrEnum):
        USER = "user"

    assert rendered("{{ messages[0].role }}", [{"role": Role.USER, "content": "Hi"}]) == "user"


def test_cancelling_a_task_ends_its_template(monkeypatch):
    async def ask(engine):
        task = asyncio.create_task(engine.chat.completions.create(messages=[user("Hi")]))
        await asyncio.to_thread(began.wait)
        task.cancel()

    def endless(code, inputs):
        began.set()
        with pytest.raises(CancelledError):
            run(compiled("{% set n = messages | length * 99999 %}{{ n ** (n ** 2) }}"), inputs)
        ended.set()
        raise CancelledError

    (folder, library), run, began, ended = built(), pool.run, threading.Event(), threading.Event()
    with AsyncMLCEngine(folder, "cpu", model_lib=library) as engine:
        monkeypatch.setattr(Capabilities, "_probe", lambda *arguments, **variables: "")
        monkeypatch.setattr(pool, "run", endless)
        asyncio.run(ask(engine))  # it waits for its threads
    assert ended.is_set()


def test_what_is_not_data_is_refused():
    with pytest.raises(RequestError, match="plain data"):
        rendered("{{ f() }}", f=lambda: 1)


@pytest.fixture
def server(tmp_path):
    folder = shutil.copytree(VECTORS / "target", tmp_path / "model")
    (folder / "chat_template.jinja").write_text(published_template("gemma4"))
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 32768}
    (folder / "config.json").write_text(json.dumps(config))
    flags = ("--device", "cpu", "--quantization", "q0f32", "--overrides", "threads=1")
    with serve(str(folder), *flags) as server:
        yield server


def is_rendering(server):
    def spent_s():
        with suppress(psutil.Error):
            return [sum(each.cpu_times()[:2]) for each in workers(server.process.pid)]

    before = spent_s()
    time.sleep(0.3)
    return spent_s() != before


@pytest.mark.faults
def test_slow_templates_hold_up_nobody_and_end_with_their_clients(server):
    def slow(path, count):
        return closing(server.send(path, {"messages": letters(count), "max_tokens": 1}))

    with ExitStack() as clients:
        for path, count in [(CHAT, 16_000), (COUNT, 16_000), *[(CHAT, 1700)] * 6]:
            clients.enter_context(slow(path, count))
        wait_until(lambda: is_rendering(server))
        for padding in (0, 100_000):
            body = {"messages": [user("Hi")], "max_tokens": 1, "user": "a" * padding}
            assert server.fetch(CHAT, body).status == 200
        assert server.metrics()["queue_size"] == 7  # both came before any slow one

    for path in (CHAT, COUNT):
        wait_until(lambda: not is_rendering(server))
        with slow(path, 16_000):
            wait_until(lambda: is_rendering(server))
        time.sleep(1)
        assert not is_rendering(server)

    with slow(CHAT, 16_000):
        wait_until(lambda: is_rendering(server))
        started = workers(server.process.pid)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "Stopping" in "".join(server.log))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(pool.CPU_SECONDS / 2) == 0
    assert not any(process.is_running() for process in started)
