"""The Python interface."""

import os
import weakref
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, closing
from queue import SimpleQueue
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress

from mlcspec.engine.core import EngineCore
from mlcspec.engine.encoding.job import (
    Input,
    PoolingJob,
    Ranked,
    as_inputs,
    embedding_job,
    is_one_input,
    ranked,
    rerank_job,
)
from mlcspec.engine.preprocessor import Prompt, is_list
from mlcspec.engine.request import Request
from mlcspec.engine.setup.options import EngineOptions, Location
from mlcspec.engine.types import Logits, Output, Sampling
from mlcspec.errors import RequestError
from mlcspec.runtime.pooling import Floats

_Inbox = SimpleQueue[Output | Exception]


class Engine(AbstractContextManager["Engine"]):
    """A model, ready to run. It is safe to call from several threads, whose requests are batched.

    A prompt is text, a list of chat messages, or token ids. The settings of `generate` and
    `stream` are the fields of `Sampling`; the model's own defaults fill the rest.
    """

    def __init__(self, model: Location, device: str = "auto", **options: Any) -> None:
        """`options` are the fields of `EngineOptions`, which are also `serve`'s flags."""
        self.core = EngineCore(EngineOptions(model=os.fspath(model), device=device, **options))
        self._close = weakref.finalize(self, self.core.worker.close)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Fail the requests in progress and free the model."""
        self._close()

    def tokenize(self, prompt: Prompt) -> list[int]:
        return self.core.tokenize(prompt)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self.core.tokenizer.decode(self.core.tokenize(token_ids))

    def generate(self, prompt: Prompt | Sequence[Prompt], **settings: Any) -> Any:
        """The Output for a prompt, or a list of them for a list of prompts."""
        outputs = [Output(index) for index in range(len(_as_batch(prompt)))]
        with closing(self.stream(prompt, **settings)) as pieces:
            for piece in pieces:
                outputs[piece.index].extend(piece)
        return outputs if _is_batch(prompt) else outputs[0]

    def stream(
        self, prompt: Prompt | Sequence[Prompt], **settings: Any
    ) -> Generator[Output, None, None]:
        """Pieces of output as they are made. Closing the iterator cancels the rest."""
        sampling, inbox = self.core.sampling(**settings), _Inbox()
        grammar = self.core.grammar(sampling)
        requests = [
            self.core.request(each, sampling, inbox.put, index=index, grammar=grammar)
            for index, each in enumerate(_as_batch(prompt))
        ]
        return self._run(requests, inbox)

    def eval(
        self, tokens: Sequence[int], logits_all: bool = False, show_progress: bool = False
    ) -> Logits:
        """The logits after the last token, or a row for each token.

        Without `logits_all`, only the tokens beyond a cached prefix are evaluated.
        """
        evaluate, inbox = "all" if logits_all else "last", _Inbox()
        request = self.core.request(tokens, Sampling(max_tokens=0), inbox.put, evaluate=evaluate)
        total, filled = len(request.tokens), 0
        rows = np.empty((total if logits_all else 1, self.core.vocab_size), np.float32)
        progress = Progress(console=Console(stderr=True), disable=not show_progress)
        with closing(self._run([request], inbox)) as pieces, progress:
            task = progress.add_task("Evaluating", total=total)
            for piece in pieces:
                for row in piece.logits:
                    rows[filled], filled = row, filled + 1
                progress.update(task, completed=total if request.done else request.computed)
        return rows if logits_all else rows[0]

    def embed(
        self,
        texts: Input | Sequence[Input],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> Floats:
        """The vector of a text or of its token ids, or a row for each in a list.

        `prompt_name` chooses one of the model's prompts, such as "query", to put before each text.
        """
        job = embedding_job(self.core, as_inputs(texts), prompt_name, prompt, dimensions)
        vectors = self._pool(job)
        return vectors[0] if is_one_input(texts) else vectors

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        top_n: int | None = None,
        *,
        prompt: str | None = None,
    ) -> list[Ranked]:
        """Each document's index and score, best first. `prompt` replaces the model's own."""
        if top_n is not None and not (isinstance(top_n, int) and top_n > 0):
            raise RequestError(
                f"top_n is {top_n!r}, but must be a whole number from 1 up.", "top_n"
            )
        return ranked(self._pool(rerank_job(self.core, query, documents, prompt)))[:top_n]

    def _pool(self, job: PoolingJob) -> Floats:
        if not job.texts:
            return np.empty((0, job.dimensions), np.float32)
        future = self.core.pool(job)
        try:
            return future.result()
        finally:
            future.cancel()

    def _run(self, requests: list[Request], inbox: _Inbox) -> Generator[Output, None, None]:
        unfinished = dict(enumerate(requests))
        try:
            self.core.submit(*requests)
            while unfinished:
                self.core.worker.check_caller()
                piece = inbox.get()
                if isinstance(piece, Exception):
                    raise piece
                if piece.finish_reason:
                    del unfinished[piece.index]
                yield piece
        finally:
            for request in unfinished.values():
                self.core.cancel(request)


def _is_batch(prompt: Prompt | Sequence[Prompt]) -> bool:
    if not is_list(prompt) or not len(prompt):
        return False
    return isinstance(prompt[0], str) or is_list(prompt[0])


def _as_batch(prompt: Any) -> Sequence[Prompt]:
    return prompt if _is_batch(prompt) else [prompt]
