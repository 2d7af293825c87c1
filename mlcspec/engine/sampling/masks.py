"""The tokens that a grammar and `min_tokens` allow, after the answer so far and after guesses.

A guess gets a copy of its parent's grammar. If it is accepted, that copy goes on, and so has done
just what a grammar would have done with no draft.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mlcspec.runtime.draws import Words
from mlcspec.text.grammars.grammar import Grammar


@dataclass(slots=True)
class _State:
    grammar: Grammar | None
    generated: int = 0
    finished: bool = False
    mask: Words | None = None  # once it has been asked for
    error: BaseException | None = None  # of the grammar, which then allows nothing
    children: dict[int, "_State | None"] = field(default_factory=dict)


class Masks:
    def __init__(
        self,
        has_token: NDArray[np.bool_],
        grammar: Grammar | None = None,
        stop_ids: Collection[int] = (),
        min_tokens: int = 0,
    ) -> None:
        self.has_token, self._stop_ids, self._min_tokens = has_token, list(stop_ids), min_tokens
        self._state = _State(grammar and grammar.copy())
        self._without_stops: Words | None = None
        self.applies = bool(grammar or min_tokens)
        self.finished = False  # the grammar's text is complete, and nothing can be added

    @property
    def error(self) -> BaseException | None:
        return self._state.error

    def after(self, guesses: Sequence[int]) -> Words | None:
        """A bit for each token. None allows all: also after guesses that are unknown or wrong."""
        if not self._state.grammar:
            is_early = self._state.generated + len(guesses) < self._min_tokens
            if is_early and self._without_stops is None:
                self._without_stops = self._packed(self.has_token.copy(), is_early)
            return self._without_stops if is_early else None
        state = self._reach(guesses)
        return self._mask(state) if state else None

    def allows(self, guesses: Sequence[int]) -> bool:
        return not self._state.grammar or self._reach(guesses) is not None

    def accept(self, token: int) -> None:
        state = self._state
        self._state = state.children.get(token) or self._advanced(state, state.grammar, token)
        self.finished = self._state.finished

    def _reach(self, guesses: Sequence[int]) -> _State | None:
        state = self._state
        for token in guesses:
            if token not in state.children:
                state.children[token] = self._fork(state, token)
            if not (child := state.children[token]):
                return None
            state = child
        return state

    def _fork(self, state: _State, token: int) -> _State | None:
        """None if the grammar fails, so that only a token which was really chosen can end it."""
        mask = self._mask(state)
        if state.grammar and 0 <= token < 32 * len(mask) and mask[token >> 5] >> (token & 31) & 1:
            with suppress(BaseException):  # Rust's panics too
                child = self._advanced(state, state.grammar.copy(), token)
                self._mask(child)
                return None if child.error else child
        return None

    def _advanced(self, state: _State, grammar: Grammar | None, token: int) -> _State:
        if grammar:
            grammar.accept(token)
        return _State(grammar, state.generated + 1, bool(grammar and grammar.finished))

    def _mask(self, state: _State) -> Words:
        if state.mask is None:
            assert state.grammar
            try:
                allowed = state.grammar.allowed() & self.has_token
            except BaseException as error:
                allowed, state.error = np.zeros_like(self.has_token), error
            state.mask = self._packed(allowed, state.generated < self._min_tokens)
        return state.mask

    def _packed(self, allowed: NDArray[np.bool_], is_early: bool) -> Words:
        """An early answer may not stop, unless nothing else is left."""
        if is_early:
            stops, allowed[self._stop_ids] = allowed[self._stop_ids], False
            if not allowed.any():
                allowed[self._stop_ids] = stops
        bits = np.packbits(allowed, bitorder="little").tobytes()
        return np.frombuffer(bits + bytes(-len(bits) % 4), np.int32)
