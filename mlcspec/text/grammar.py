"""Keep a request's output within a JSON schema, through llguidance."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mlcspec.errors import RequestError
from mlcspec.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance._lib import JsonCompileOptions

# One line, with an optional space after each separator: a model cannot idle in whitespace.
_SPACING: "JsonCompileOptions" = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


class Grammar:
    """The tokens that may come next. Stop tokens are among them only after a complete value."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, json_schema: Mapping[str, Any]
    ) -> None:
        from llguidance import LLMatcher

        try:
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(dict(json_schema)), _SPACING)
        except (TypeError, ValueError, RecursionError) as error:
            raise _refusal(str(error)) from None
        self._matcher = LLMatcher(tokenizer.guidance, grammar, log_level=0)
        self._vocab_size = vocab_size
        self._stop_ids = [token for token in tokenizer.stop_token_ids if token < vocab_size]
        self._check()

    @property
    def finished(self) -> bool:
        """The value is complete and nothing can be added to it."""
        return self._matcher.is_stopped()

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        allowed[self._stop_ids] = self._matcher.is_accepting()
        return allowed

    def accept(self, token: int) -> None:
        if token not in self._stop_ids:
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())


def _refusal(cause: str) -> RequestError:
    first_line = cause.strip().partition("\n")[0].rstrip(".")
    return RequestError(f"The JSON schema cannot be enforced: {first_line}.", "response_format")
