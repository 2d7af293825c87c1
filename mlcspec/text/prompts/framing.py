"""An encoder's inputs: a text, or a query and a document, between the model's special tokens.

As in sentence-transformers, what is too long is cut, and the special tokens are kept.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from mlcspec.errors import MlcspecError, RequestError
from mlcspec.templates import Template
from mlcspec.templates.render import render
from mlcspec.text.tokenizer.escaping import Escaper
from mlcspec.text.tokenizer.files import TokenizerFiles
from mlcspec.text.tokenizer.tokenizer import Tokenizer

_ROLES = ("system", "query", "document")
_PLACE = "\0{}\0"  # stands for a role's text while a template is rendered
# What Qwen3's rerankers were trained on. Their first files have only the chat model's template.
_QWEN3_RERANKER = Template(
    "qwen3-reranker",
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if messages[0].role == 'system' else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\n\n' }}",
)


class Framed(NamedTuple):
    ids: list[int]
    is_cut: bool
    second_segment: int | None = None  # where it starts


class Framing:
    """For a model whose tokenizer knows how to join a pair."""

    def __init__(self, tokenizer: Tokenizer, files: TokenizerFiles, lower_case: bool) -> None:
        self._tokenizer, self._lower_case = tokenizer, lower_case
        self._keeps_end = files.settings.get("truncation_side") == "left"
        self._single, self._pair = tokenizer.frame(1), tokenizer.frame(2)

    def texts(self, texts: Sequence[str], limit: int) -> list[Framed]:
        return [self._framed(ids, limit) for ids in self._tokenized(texts, limit, "input")]

    def ids(self, ids: list[int], limit: int) -> Framed:
        """They may have their special tokens already."""
        before, after = self._single.runs
        ids = ids[len(before) :] if ids[: len(before)] == before else ids
        ids = ids[: -len(after)] if after and ids[-len(after) :] == after else ids
        return self._framed(ids, limit)

    def prompt_tokens(self, prompt: str, limit: int) -> int:
        """How many of a text's first tokens are its prompt's."""
        return len(self.texts([prompt], limit)[0].ids) - len(self._single.runs[1]) if prompt else 0

    def pairs(self, prompt: str, query: str, documents: Sequence[str], limit: int) -> list[Framed]:
        """The longer of the two is cut first, down to half of the room."""
        (before, between, after), room = self._pair.runs, _room(limit, *self._pair.runs)
        (first,), framed = self._tokenized([prompt + query], limit, "query"), []
        offset = self._pair.second_segment
        for second in self._tokenized(documents, limit, "documents"):
            shorter = min(len(first), len(second), room // 2)
            for_query = room - shorter if len(first) > len(second) else shorter
            start = before + self._cut(first, for_query) + between
            segment = None if offset is None else len(start) + offset
            ids = start + self._cut(second, room - for_query) + after
            framed.append(Framed(ids, len(first) + len(second) > room, segment))
        return framed

    def _tokenized(self, texts: Sequence[str], limit: int, param: str) -> list[list[int]]:
        texts = [text.lower() for text in texts] if self._lower_case else texts
        return self._tokenizer.encode_enough(texts, limit + 1, param, self._keeps_end)

    def _framed(self, ids: list[int], limit: int) -> Framed:
        (before, after), room = self._single.runs, _room(limit, *self._single.runs)
        return Framed(before + self._cut(ids, room) + after, len(ids) > room)

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids[max(len(ids) - count, 0) :] if self._keeps_end else ids[:count]


class ChatFraming(Framing):
    """For a language model that is asked whether a document answers a query.

    Only the template can write its markers, and what follows the document is never cut.
    """

    def __init__(self, tokenizer: Tokenizer, files: TokenizerFiles, lower_case: bool) -> None:
        super().__init__(tokenizer, files, lower_case)
        own = files.chat_template or ""
        knows_pairs = re.search(r"""["']document["']""", own)
        template = Template("pair", own) if knows_pairs else _QWEN3_RERANKER
        self._escape, self._keeps_end = Escaper(tokenizer.added), False

        @lru_cache(2)
        def markup(has_prompt: bool) -> str:
            roles = _ROLES if has_prompt else _ROLES[1:]
            messages = [{"role": role, "content": _PLACE.format(role)} for role in roles]
            text = render(template, messages, files.named_tokens | {"add_generation_prompt": False})
            if text.count(_PLACE.format("document")) != 1:
                raise MlcspecError(f"The template of {files.origin} must write a document once.")
            return text

        self._markup = markup

    def pairs(self, prompt: str, query: str, documents: Sequence[str], limit: int) -> list[Framed]:
        given = dict(zip(_ROLES, self._escape([prompt, query]), strict=False))
        start, end = (
            re.sub(_PLACE.format("(system|query)"), lambda place: given[place[1]], part)
            for part in self._markup(bool(prompt)).split(_PLACE.format("document"))
        )
        opening, closing = self._tokenized([start, end], limit, "query")
        if len(opening) + len(closing) >= limit:
            raise RequestError(
                f"The query leaves no room for a document in {limit} tokens. Shorten it.", "query"
            )
        # A document's first and last words may merge with the markup beside them.
        texts = [start + self._escape(document) + end for document in documents]
        kept = limit - len(closing)
        return [
            Framed(ids[:kept] + closing, True) if len(ids) > limit else Framed(ids, False)
            for ids in self._tokenized(texts, limit, "documents")
        ]


def _room(limit: int, *runs: list[int]) -> int:
    if (room := limit - sum(map(len, runs))) < 1:
        raise RequestError(
            f"A context of {limit} tokens holds only the model's special tokens. Start with a "
            "larger context_window_size."
        )
    return room
