"""The token at each position: argmax(processed logits / temperature + keyed noise)."""

import math
from collections.abc import Sequence

import numpy as np

from mlcspec.artifact.sampling import LEAST_TEMPERATURE, NO_SPAN
from mlcspec.engine.sampling.masks import Masks
from mlcspec.engine.sampling.noise import noise_key
from mlcspec.engine.sampling.on_host import draw_token
from mlcspec.engine.sampling.penalties import Penalties
from mlcspec.engine.types import Logits, Sampling
from mlcspec.errors import MlcspecError, RequestError
from mlcspec.runtime.draws import Draw

_LEAST_TOP_P = 1e-20  # float32 holds it, and it keeps only the best token
_ANY_TOP_K = 1 << 30


class Sampler:
    def __init__(
        self, sampling: Sampling, seed: int, choice: int, tokens: list[int], masks: Masks
    ) -> None:
        """`tokens` is the prompt, to which the caller appends each token after `accept`."""
        s = self._sampling = sampling
        self._seed, self._choice, self.masks = seed, choice, masks
        self._tokens, self._prompt_tokens = tokens, len(tokens)
        penalizes = s.presence_penalty or s.frequency_penalty or s.repetition_penalty != 1
        self._penalties = Penalties(s, tokens) if penalizes or s.logit_bias else None
        self._temperature = 0.0 if s.greedy else max(s.temperature, LEAST_TEMPERATURE)
        span = -self._temperature * math.log(s.min_p) if s.min_p else NO_SPAN
        self._cuts = min(max(s.top_k, 0), _ANY_TOP_K), max(s.top_p, _LEAST_TOP_P), span
        is_cut = not s.greedy and (s.top_k > 0 or s.top_p < 1 or s.min_p > 0)
        self.reads_text = bool(self._penalties or masks.applies)  # and not only its length
        self.is_plain = not (is_cut or self.reads_text)  # only a temperature

    def draw(self, guesses: Sequence[int] = (), count: int = 1) -> Draw:
        """For the token after the text and these guesses, which are negative if not yet known."""
        if self._temperature:
            position = len(self._tokens) - self._prompt_tokens + len(guesses)
            key = noise_key(self._seed, self._choice, position)
            draw = Draw(count, self._temperature, key, *self._cuts)
        else:
            draw = Draw(count)
        if self._penalties:
            draw.edits, draw.own_edits = self._penalties.edits(guesses)
        if self.masks.applies:
            draw.mask = self.masks.after(guesses)
        return draw

    def pick(self, logits: Logits) -> int:
        """The next token, chosen on the host: after the logits processors, if there are any."""
        scores = logits.copy()
        for processor in self._sampling.logits_processor:
            scores = np.array(processor(list(self._tokens), scores), np.float32)
            if scores.shape != logits.shape:
                raise RequestError(
                    f"A logits processor returned shape {scores.shape}. It must return the "
                    f"{len(logits)} logits.",
                    "logits_processor",
                )
        return draw_token(scores, self.draw(), self.masks.has_token)

    def accept(self, token: int) -> None:
        if self.masks.applies:
            self.masks.accept(token)

    def failure(self) -> BaseException:
        """Why the next token could not be chosen."""
        if self._sampling.logits_processor or self.masks.applies:
            return self.masks.error or RequestError(
                "No token can be chosen: the logits are not finite, or every token is ruled out. "
                "Check the logits processors and the response format."
            )
        return MlcspecError("The model's logits are not finite. Convert its weights again.")
