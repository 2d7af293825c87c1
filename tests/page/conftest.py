"""Chromium, and two servers on 127.0.0.1: the real one, and one that says what it is told."""

import asyncio
import json
import os
import queue
import shutil
import socket
import threading
from contextlib import contextmanager

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Mount, Route

from mlcspec.server.chat_page import page_routes
from serving import model_flags, serve, wait_until

KEY = "sesame"
TIMEOUT_MS = 30_000  # reached only by a failure


class Script:
    """Serves the page under a prefix, as a proxy would, and streams what a test hands it."""

    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}/behind/proxy/"
        self.reset()

    def reset(self):
        self.requests, self.streams, self._events = [], 0, queue.SimpleQueue()
        self.model, self.other_models = "<b>scripted</b>", []

    def say(self, *tokens, field="content"):
        """One chunk. A token is text, or (text, its source)."""
        pairs = [(token, None) if isinstance(token, str) else token for token in tokens]
        delta = {field: "".join(text for text, _ in pairs)}
        tokens = [{"text": text, "guessed_by": source} for text, source in pairs if text]
        sources = [source for _, source in pairs]
        self.event({"choices": [{"delta": delta, "tokens": tokens, "guessed_by": sources}]})

    def finish(self, reason="stop"):
        self.event({"choices": [{"delta": {}, "finish_reason": reason}]})
        rates = {"decode_tokens": 9, "decode_tokens_per_s": 12.5, "verify_rounds": 4}
        self.event({"choices": [], "usage": {"extra": rates}})
        self.close()

    def event(self, data):
        self._events.put(f"data: {json.dumps(data, ensure_ascii=False)}\n\n".encode())

    def close(self):
        self._events.put(None)

    def app(self):
        async def models(request):
            return JSONResponse({"data": [{"id": self.model}, *self.other_models]})

        async def chat(request):
            self.requests.append(await request.json())
            return StreamingResponse(self._stream(self._events), media_type="text/event-stream")

        api = [Route("/v1/models", models), Route("/v1/chat/completions", chat, methods=["POST"])]
        return Starlette(routes=[Mount("/behind/proxy", routes=[*page_routes(), *api])])

    async def _stream(self, events):
        self.streams += 1
        try:
            while True:
                while events.empty():
                    await asyncio.sleep(0.005)
                if (event := events.get()) is None:
                    return
                middle = len(event) // 2  # a network may cut an event anywhere
                yield event[:middle]
                await asyncio.sleep(0.002)
                yield event[middle:]
        finally:
            self.streams -= 1


class Chat:
    """The page, as its user sees it."""

    def __init__(self, page):
        self.page = page
        self.message = page.get_by_role("textbox", name="Message")
        self.switch = page.get_by_role("switch", name="Show guesses")
        self.turns = page.locator("article")
        self.turn = self.turns.last
        self.answer = self.turn.locator(".answer")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def ask(self, question="Hello"):
        self.message.fill(question)
        self.message.press("Enter")

    def wait_for_models(self):
        self.page.locator("#model option").first.wait_for(state="attached")

    def wait_for_end(self):
        self.button("Retry").wait_for()

    def set_offline(self, offline):
        self.page.context.set_offline(offline)


@pytest.fixture(scope="session")
def expect():
    from playwright.sync_api import expect  # here, since only the `browser` extra has it

    expect.set_options(timeout=TIMEOUT_MS)
    return expect


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, no other test could start an event loop."""
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium")
    assert path, "These tests need chromium on PATH."
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]  # Playwright turns off background networking
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture(scope="module")
def visit(browser):
    """Each visit checks that the page asks only its own server, and raises no error."""

    @contextmanager
    def visiting(url, **options):
        strays, faults = [], []
        with browser.new_context(**options) as context:
            context.set_default_timeout(TIMEOUT_MS)
            context.on("request", lambda r: r.url.startswith(url) or strays.append(r.url))
            page = context.new_page()
            page.on("pageerror", lambda error: faults.append(str(error)))
            page.on("console", lambda m: m.type == "error" and faults.append(m.text))
            page.goto(url)
            yield Chat(page)
        assert not strays
        assert not [fault for fault in faults if not fault.startswith("Failed to load resource")]

    return visiting


@pytest.fixture(scope="session")
def running_script():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        script = Script(listening.getsockname()[1])
        config = uvicorn.Config(script.app(), lifespan="off", ws="none", log_config=None)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listening],))
        thread.start()
        yield script
        server.should_exit = server.force_exit = True
        thread.join()


@pytest.fixture
def script(running_script):
    wait_until(lambda: not running_script.streams)
    running_script.reset()
    return running_script


@pytest.fixture
def chat(visit, script):
    with visit(script.url, permissions=["clipboard-read", "clipboard-write"]) as chat:
        chat.wait_for_models()  # so that no test meets that request half-way
        yield chat


@pytest.fixture(scope="session")
def server():
    with serve(*model_flags(), key=KEY, env=os.environ | {"MLCSPEC_API_KEY": KEY}) as running:
        yield running
