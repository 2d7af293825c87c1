"""Which of a model's rows stand for a token. Embeddings are often padded beyond the tokenizer."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from mlcspec.errors import RequestError


class Vocabulary:
    def __init__(self, size: int, ids: NDArray[np.int64]) -> None:
        self.size, self.ids = size, ids
        self.has_token = np.zeros(size, np.bool_)
        self.has_token[ids] = True

    def check(self, ids: Iterable[object], param: str) -> list[int]:
        checked = []
        for token in ids:
            whole = isinstance(token, int | np.integer) and not isinstance(token, bool)
            if not (whole and 0 <= token < self.size):  # type: ignore[operator]
                limit = f"token ids are integers from 0 to {self.size - 1}"
                raise RequestError(f"{param} holds {token!r}, but this model's {limit}.", param)
            checked.append(int(token))  # type: ignore[call-overload]
        return checked
