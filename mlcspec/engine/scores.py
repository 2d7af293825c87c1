"""The target's pass over a batch, and what it makes of the rows that get logits.

Tokens and log-probabilities are drawn on the device, and all come back in one copy. A row of logits
comes only if the caller wants it, or for a logits processor, or from a library that cannot sample.
"""

from itertools import islice

from mlcspec.artifact.library import NO_TOKEN
from mlcspec.artifact.sampling import TOKEN_FIELDS
from mlcspec.engine.request import Request
from mlcspec.engine.sampling.on_host import token_logprob
from mlcspec.engine.speculation.tree import Node
from mlcspec.engine.types import Logits, TokenLogprob
from mlcspec.runtime.draws import Draw
from mlcspec.runtime.logits import Columns, DeviceLogits
from mlcspec.runtime.model import Model
from mlcspec.runtime.queue import Value
from mlcspec.runtime.rows import Rows

Scored = Node | tuple[Request, int]  # or a position in a prompt


class Scores:
    def __init__(
        self, target: Model, columns: Columns, batch: Rows, rows: dict[Scored, int]
    ) -> None:
        self._target, self._rows, self._samples = target, rows, target.library.samples
        self._picks: dict[Scored, int] = {}  # places of draws
        self._rankings: dict[Scored, int] = {}  # and of those for log-probabilities
        self._arrived: dict[Scored, Logits] = {}
        self._on_device: dict[Scored, tuple[DeviceLogits, int]] = {}
        with target.queue.together():
            self._score(target.forward(batch), columns)
        if rows:
            self._drawn = target.draws.read()

    def __contains__(self, node: Node) -> bool:
        return node in self._rows

    def after(self, node: Node) -> tuple[int, Logits | None, TokenLogprob | None]:
        """The token, and what else its request wants. Call only for the text's last token."""
        request, logits = node.request, self.logits(node)
        if (place := self._picks.get(node)) is None:
            assert logits is not None
            token = request.sampler.pick(logits)
        else:
            token = self._drawn.token(place)
        if token == NO_TOKEN:
            raise request.sampler.failure()
        if request.sampling.logprobs is None:
            return token, logits, None
        if place is None or node not in self._rankings:
            return token, logits, _from_logits(request, token, logits)
        return token, logits, self._logprob(request, node, token, self._drawn.logit(place))

    def of_prompt(self, request: Request, position: int) -> Logits | TokenLogprob | None:
        key, token = (request, position), request.tokens[position + 1]
        if (place := self._rankings.get(key)) is not None:
            return self._logprob(request, key, token, self._drawn.asked(place, _ranked(request)))
        logits = self.logits(key)
        return logits if request.evaluate else _from_logits(request, token, logits)

    def logits(self, key: Scored) -> Logits | None:
        """If they were to come to the host."""
        if found := self._on_device.get(key):
            return found[0].row(found[1])
        return self._arrived.get(key)

    def _score(self, hidden: Value, columns: Columns) -> None:
        target, rows = self._target, iter(self._rows.items())
        ask, ask_prompt = self._ask, self._ask_prompt
        while chunk := dict(islice(rows, target.max_scored)):
            # The last chunk's logits make way for these.
            self._arrived |= {key: logits.row(at) for key, (logits, at) in self._on_device.items()}
            self._on_device.clear()
            logits = target.project(hidden, [*chunk.values()], columns)
            for row, key in enumerate(chunk):
                is_whole = ask_prompt(key, row) if isinstance(key, tuple) else ask(key, row)
                if is_whole:
                    self._on_device[key] = logits, row
            target.draws.run(logits)

    def _ask(self, node: Node, row: int) -> bool:
        """Returns whether the host needs the whole row."""
        request, draws = node.request, self._target.draws
        sampling = request.sampling
        if not request.max_tokens:
            return bool(request.evaluate)
        if sampling.logits_processor or not (self._samples or request.sampler.is_plain):
            return True
        self._picks[node] = draws.add(node.draw(), row)
        if sampling.logprobs is not None:
            if not self._samples:
                return True
            self._rankings[node] = draws.add(Draw(_ranked(request)), row)
        return sampling.return_logits

    def _ask_prompt(self, key: tuple[Request, int], row: int) -> bool:
        request, position = key
        if request.evaluate or not self._samples:
            return True
        draw = Draw(_ranked(request), asked=request.tokens[position + 1])
        self._rankings[key] = self._target.draws.add(draw, row)
        return False

    def _logprob(self, request: Request, key: Scored, token: int, logit: float) -> TokenLogprob:
        drawn, place = self._drawn, self._rankings[key]
        tokens, (best, *_) = drawn.candidates(place, _ranked(request))
        offset = best - drawn.logit(place)  # one for all, so a token has one log-probability
        top = [
            (other, min(drawn.logit(place + rank * TOKEN_FIELDS) + offset, 0.0))
            for rank, other in enumerate(tokens[: request.sampling.logprobs or 0])
            if other != NO_TOKEN
        ]
        return TokenLogprob(token, min(logit + offset, 0.0), top)


def _ranked(request: Request) -> int:
    """At least the best token, which tells the softmax's denominator."""
    return request.sampling.logprobs or 1


def _from_logits(request: Request, token: int, logits: Logits | None) -> TokenLogprob:
    assert logits is not None
    count = request.sampling.logprobs or 0
    return token_logprob(logits, token, count, request.tokenizer.token_ids)
