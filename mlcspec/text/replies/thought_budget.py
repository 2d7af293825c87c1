"""Close a thought that has used up its tokens, so that the answer can begin."""

import numpy as np
from numpy.typing import NDArray

from mlcspec.text.replies.form import ReplyForm
from mlcspec.text.replies.parser import parser_type

_LEAD = 1000  # over the best logit: beyond any bias, and yet a grammar can overrule it


class ThoughtBudget:
    """A logits processor. It has no state, so the answers to one prompt can share it."""

    def __init__(self, form: ReplyForm, tokens: int) -> None:
        assert form.thought
        self._form, self._start = form, len(form.prompt_ids)
        self._end = self._start + tokens
        encode = form.tokenizer.encode
        self._closing = encode(form.thought.inner_gap + form.thought.closer)[len(encode("")) :]

    def __call__(self, token_ids: list[int], logits: NDArray[np.float32]) -> NDArray[np.float32]:
        beyond = len(token_ids) - self._end
        if 0 <= beyond < len(self._closing):
            parser = parser_type(self._form)(self._form)
            parser.push(token_ids[self._start :])
            if parser.is_thinking:
                logits[self._closing[beyond]] = logits.max() + _LEAD
        return logits
