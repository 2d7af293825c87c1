"""Texts to embed or pairs to score, checked and tokenized. That needs no weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mlcspec.engine.preprocessor import Preprocessor, is_list
from mlcspec.errors import RequestError
from mlcspec.runtime.encoder import Text
from mlcspec.runtime.pooling import Floats
from mlcspec.text.prompts.framing import Framed

Input = str | Sequence[int]
# What sentence-transformers tries for a query and for a document. Neither need exist.
_USUAL_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}


@dataclass(frozen=True)
class PoolingJob:
    """It can be pickled."""

    texts: list[Text]
    truncated: int = 0  # how many of them were cut
    dimensions: int = 1  # that are kept of each result
    normalize: bool = False  # what is kept

    @property
    def prompt_tokens(self) -> int:
        return sum(len(text.tokens) for text in self.texts)


class Ranked(NamedTuple):
    index: int  # type: ignore[assignment]  # in the documents as they were given
    score: float


def ranked(scores: Floats) -> list[Ranked]:
    """Best first, and equals in the order given."""
    return sorted(map(Ranked, range(len(scores)), scores[:, 0].tolist()), key=lambda r: -r.score)


def is_one_input(inputs: Any) -> bool:
    return not is_list(inputs) or (len(inputs) > 0 and _is_whole(inputs[0]))


def as_inputs(inputs: Any) -> Sequence[Input]:
    return [inputs] if is_one_input(inputs) else inputs


def embedding_job(
    model: Preprocessor,
    inputs: Sequence[Input],
    prompt_name: str | None = None,
    prompt: str | None = None,
    dimensions: int | None = None,
) -> PoolingJob:
    model.check_task("embed")
    spec, framing, limit = model.config.spec, model.tokenizer.framing, model.context_size
    assert spec.encoder and framing
    width = spec.encoder.width(spec.hidden_size)
    if dimensions is not None and not (_is_whole(dimensions) and 0 < dimensions <= width):
        raise RequestError(
            f"dimensions is {dimensions!r}, but must be a whole number from 1 to {width}.",
            "dimensions",
        )
    is_chosen, prompt = bool(prompt_name or prompt), _prompt(model, prompt_name, prompt)
    if all(isinstance(each, str) for each in inputs):
        framed = framing.texts([prompt + str(text) for text in inputs], limit)
        skipped = framing.prompt_tokens(prompt, limit)
    elif all(map(is_list, inputs)):
        if is_chosen and prompt:
            raise RequestError("Token ids take no prompt. Send text, or leave it out.", "input")
        framed, skipped = [framing.ids(_checked_ids(model, ids), limit) for ids in inputs], 0
    else:
        raise RequestError("The inputs must all be texts, or all be lists of token ids.", "input")
    kept = min(dimensions or model.config.truncate_dim or width, width)
    job = _job(framed, "input", skipped)
    return replace(job, dimensions=kept, normalize=spec.encoder.normalized)


def rerank_job(
    model: Preprocessor, query: str, documents: Sequence[str], prompt: str | None = None
) -> PoolingJob:
    model.check_task("rerank")
    assert model.tokenizer.framing
    if not isinstance(query, str):
        raise RequestError(f"The query must be text, not {query!r:.60}.", "query")
    if not (is_list(documents) and all(isinstance(each, str) for each in documents)):
        raise RequestError("The documents must be a list of texts.", "documents")
    prompt = _prompt(model, None, prompt)
    framed = model.tokenizer.framing.pairs(prompt, query, documents, model.context_size)
    return _job(framed, "documents")


def _job(framed: list[Framed], param: str, prompt_tokens: int = 0) -> PoolingJob:
    if empty := [index for index, each in enumerate(framed) if not each.ids]:
        raise RequestError(f"{param}[{empty[0]}] has no tokens. Give it some text.", param)
    # Arrays, since a list of Python's integers takes nine times the memory while it waits.
    texts = [Text(np.array(f.ids, np.int32), f.second_segment, prompt_tokens) for f in framed]
    return PoolingJob(texts, sum(each.is_cut for each in framed))


def _prompt(model: Preprocessor, name: str | None, prompt: str | None) -> str:
    if prompt is not None:
        if name is not None or not isinstance(prompt, str):
            raise RequestError("Give either a prompt, as text, or a prompt_name.", "prompt")
        return prompt
    prompts, default = model.config.prompts, model.config.default_prompt_name
    if name is None:
        return prompts.get(default or "", "")
    if name not in (names := [*(prompts | _USUAL_PROMPTS)]):
        raise RequestError(
            f"{model.name} has no prompt named {name!r:.60}. Use one of {', '.join(names)}.",
            "prompt_name",
        )
    return next(filter(None, map(prompts.get, _USUAL_PROMPTS.get(name, (name,)))), "")


def _checked_ids(model: Preprocessor, ids: Any) -> list[int]:
    try:
        return model.tokenizer.check_ids(ids, "input")
    except RequestError as error:
        raise RequestError(
            f"{error} They may be another tokenizer's, so send text: LangChain's OpenAIEmbeddings "
            "does with check_embedding_ctx_length=False.",
            "input",
        ) from None


def _is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)
