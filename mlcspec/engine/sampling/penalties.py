"""Logit bias and penalties, as the edits of artifact/sampling.py.

Repetition counts the prompt too, as in transformers, and the others only the output, as in OpenAI's
API. With a window, all three count the text's last tokens, as in llama.cpp.
"""

import struct
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mlcspec.artifact.sampling import EDIT_FIELDS
from mlcspec.engine.types import Sampling
from mlcspec.runtime.draws import Words

_EDIT = struct.Struct("i3f")


class Penalties:
    def __init__(self, sampling: Sampling, tokens: list[int]) -> None:
        """`tokens` is the prompt, and grows."""
        s = self._sampling = sampling
        self._tokens, self._window = tokens, s.repeat_last_n
        self._taken = len(tokens)  # how many of them the rest reflects
        has_window = self._window >= 0
        self._counts = Counter(tokens[max(len(tokens) - self._window, 0) :] if has_window else ())
        self._in_prompt = set(() if has_window or s.repetition_penalty == 1 else tokens)
        edited = dict.fromkeys((*s.logit_bias, *self._counts, *self._in_prompt))
        self._starts = {token: index * _EDIT.size for index, token in enumerate(edited)}
        self._packed = bytearray().join(map(self._edit, edited))
        self._shared: Words | None = None

    def edits(self, guesses: Sequence[int]) -> tuple[Words, Words | None]:
        """Those after the text, and those that these guesses then change."""
        if self._taken < len(self._tokens):
            for token, change in self._changes(self._tokens[self._taken :]).items():
                self._counts[token] += change
                start = self._starts.setdefault(token, len(self._packed))
                self._packed[start : start + _EDIT.size] = self._edit(token)
            self._taken, self._shared = len(self._tokens), None
        if self._shared is None:
            self._shared = _as_words(bytes(self._packed))
        if not guesses:
            return self._shared, None
        changes = self._changes(guesses).items()
        own = b"".join(self._edit(token, change) for token, change in changes if token >= 0)
        return self._shared, _as_words(own)

    def _changes(self, more: Sequence[int]) -> Counter[int]:
        """To the counts, if these follow the tokens that have been taken."""
        changes, end = Counter(more), self._taken
        if self._window >= 0:
            left = range(max(end - self._window, 0), max(end + len(more) - self._window, 0))
            changes.subtract(self._tokens[at] if at < end else more[at - end] for at in left)
        return changes

    def _edit(self, token: int, change: int = 0) -> bytes:
        s, count = self._sampling, self._counts.get(token, 0) + change
        factor = s.repetition_penalty if count or token in self._in_prompt else 1.0
        penalty = s.presence_penalty + s.frequency_penalty * count if count else 0.0
        return _EDIT.pack(token, s.logit_bias.get(token, 0.0), factor, penalty)


def _as_words(edits: bytes) -> Words:
    return np.frombuffer(edits, np.int32).reshape(-1, EDIT_FIELDS)
