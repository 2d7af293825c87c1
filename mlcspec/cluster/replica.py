"""One engine, as the door sees it."""

import os
from collections.abc import AsyncGenerator
from contextlib import aclosing

from mlcspec.api.run import Run
from mlcspec.cluster.fingerprint import fingerprint
from mlcspec.cluster.messages import Admission, Card, Reply, Report, Ticket
from mlcspec.engine.core import Core
from mlcspec.errors import EngineStoppedError, MlcspecError
from mlcspec.loaders.source import Source
from mlcspec.text.tokenizer_files import TokenizerFiles

# Between an answer's steps, each of which is a message that takes time from decoding.
STREAM_GAP_S = 0.05
WHOLE_GAP_S = 1.0  # nobody reads these yet: they only limit the work that a crash loses


class Replica:
    def __init__(self, core: Core, conv_template: str | None, name: str, node: str) -> None:
        files = TokenizerFiles.read(Source.find(core.folder))
        assert files, "the engine has opened them"
        self.core, self.name, self._node = core, name, node
        self.card = Card(core.name, core.config, files, conv_template, core.context_size)
        self.fingerprint, self._vocabulary = fingerprint(core), self.card.vocabulary
        self._running = 0

    async def run(self, ticket: Ticket) -> AsyncGenerator[Reply, None]:
        """A refusal is a reply, so that it reaches the door as it is. A dead engine raises."""
        self._running += 1
        try:
            self._check(ticket)
            gap_s = STREAM_GAP_S if ticket.job.stream else WHOLE_GAP_S
            run = await Run.prepare(self.core, ticket.job, so_far=ticket.so_far, gap_s=gap_s)
            yield Admission(self.name, self.fingerprint)
            async with aclosing(run.async_steps()) as steps:
                async for step in steps:
                    yield step
        except MlcspecError as error:
            if not self.core.alive:
                raise
            yield error
        finally:
            self._running -= 1

    def report(self) -> Report:
        return Report(self.name, self._node, os.getpid(), self._running, self.core.stats)

    def _check(self, ticket: Ticket) -> None:
        if ticket.vocabulary != self._vocabulary:
            raise MlcspecError(
                f"Node {self._node} has another tokenizer for {self.core.name} than the server "
                "started with. Give every node the same model, and restart the server."
            )
        if ticket.fingerprint not in (None, self.fingerprint):
            raise EngineStoppedError(
                "The replica that was writing this answer has died, and no other has the same "
                "weights and library, so none would carry it on exactly. Send the request again."
            )
