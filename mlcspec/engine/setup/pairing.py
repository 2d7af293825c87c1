"""Decide how a draft serves a target. A wrong pairing is refused, a doubtful one gets a warning."""

import re
import shlex

import numpy as np

from mlcspec.errors import MlcspecError
from mlcspec.loaders.files.source import Source
from mlcspec.log import logger
from mlcspec.spec.draft_methods import METHODS
from mlcspec.stages.converted import Converted
from mlcspec.stages.head_origin import size_mismatch
from mlcspec.stages.published_drafts import DRAFTS
from mlcspec.text.prompts.chat_tokenizer import ChatTokenizer
from mlcspec.text.tokenizer.files import TOKENIZER_NAME, TokenizerFiles

_GGUF_ENDING = re.compile(r"(([-.](ud-)?(i?q\d\w*|b?f\d\d))?(-\d+-of-\d+)?[-.]gguf)(:.*)?$")
_QUANTIZED_ENDING = re.compile(r"-(awq|gptq|fp8|nvfp4|mxfp4|w\da\d+)\b.*")
_SPARE_TOKEN = re.compile(r"reserved|unused|control_\d", re.IGNORECASE)


def resolve_mode(target: Converted, draft: Converted | None, mode: str) -> str:
    """The speculative mode to run in, which is never "auto"."""
    _refuse_head_as_target(target, draft)
    for model in (target, draft) if draft else ():
        if model.config.spec.encoder:
            raise MlcspecError(
                f"{model.name} writes no text, so it can neither draft nor have a draft. Leave "
                "--additional-models out."
            )
    if target.config.spec.encoder:
        return "disable"
    if mode in ("disable", "lookup"):
        return mode
    if draft is None:
        if mode == "auto" and (published := _published_draft(target)):
            logger.info(
                f"A draft is published for {target.name}, and may make it faster without changing "
                f"its answers. To download and use it, add: --additional-models {published}"
            )
        if target.config.spec.mtp and mode in ("auto", "mtp"):
            return "mtp"
        if mode == "auto":
            return "lookup"
        if mode == "mtp":
            raise MlcspecError(
                f"{target.name} has no MTP layer. Qwen3.5 is published with one, which most "
                "fine-tunes lose, and Gemma 4's is its assistant, for --additional-models. Name a "
                "draft there, or leave --speculative-mode out."
            )
        raise MlcspecError(
            f"--speculative-mode {mode} needs a draft: name one with --additional-models, "
            "or use --speculative-mode lookup, which needs none."
        )
    fitting, description = draft.config.spec.method.mode, draft.config.spec.method.description
    if mode not in ("auto", fitting):
        model_type = next(each.model_type for each in METHODS.values() if each.mode == mode)
        raise MlcspecError(
            f"{draft.name} is {description}, which --speculative-mode {mode} cannot use. "
            f"Pass --speculative-mode {fitting}, or give a draft that converts with "
            f"--model-type {model_type}."
        )
    if not draft.config.spec.is_head:
        return fitting
    fault = size_mismatch(draft.config.spec, target.config.spec)
    if fault := fault or _token_mismatch(target, draft):
        raise MlcspecError(
            f"{draft.name} cannot draft for {target.name}: {fault}. "
            "Use a head trained for that model."
        )
    if doubt := _other_origin(target, draft):
        logger.warning(
            f"{draft.name} fits {target.name} but seems made for another model: {doubt}. "
            "Answers will not change, but few drafts may be accepted."
        )
    return fitting


def foreign_tokenizer(target: Converted, draft: Converted) -> ChatTokenizer | None:
    """A small draft's tokenizer, if it is not the target's."""
    if draft.config.spec.is_head or not (fault := _token_mismatch(target, draft)):
        return None
    logger.warning(
        f"The tokenizers of {target.name} and {draft.name} differ: {fault}. Drafts will pass "
        "through text. Answers will not change, but a draft with the same tokenizer gains more."
    )
    return ChatTokenizer.open(draft.folder, draft.config, "LM")


def _refuse_head_as_target(target: Converted, draft: Converted | None) -> None:
    if not (spec := target.config.spec).is_head:
        return
    swapped = draft.name if draft and not draft.config.spec.is_head else None
    model = swapped or target.config.base_model or "MODEL"
    command = shlex.join(["mlcspec", "serve", model, "--additional-models", target.name])
    raise MlcspecError(
        f"{target.name} is {spec.method.description}, which drafts for a model and cannot run "
        f"alone. Name the model first: {command}"
    )


def _token_mismatch(target: Converted, draft: Converted) -> str | None:
    """The first id that means different things. Either side may have added tokens of its own."""
    ours, theirs = (TokenizerFiles.read(Source.find(model.folder)) for model in (target, draft))
    if not ours or not theirs or ours.contents[TOKENIZER_NAME] == theirs.contents[TOKENIZER_NAME]:
        return None
    tokenizers = ours.load(), theirs.load()
    tables = [{index: text for text, index in each.get_vocab().items()} for each in tokenizers]
    added = [each.get_added_tokens_decoder() for each in tokenizers]
    for index in sorted({index for index, _ in tables[0].items() ^ tables[1].items()}):
        texts = [table.get(index) for table in tables]
        ordinary = any(text and index not in ids for text, ids in zip(texts, added, strict=True))
        # Later releases of a model give names to tokens that earlier ones kept spare.
        spare = any(text is None or _SPARE_TOKEN.search(text) for text in texts)
        if ordinary or not spare:
            in_target, in_draft = ("absent" if text is None else repr(text) for text in texts)
            return f"token {index} is {in_target} in the target and {in_draft} in the draft"
    return None


def _other_origin(target: Converted, head: Converted) -> str | None:
    base = head.config.base_model or head.weights.base_model
    if base and not _is_named(target, base):
        return f"its base model is {base}"
    ours, theirs = target.weights.embedding_sample, head.weights.embedding_sample
    # The tolerance allows for a copy saved in another float type.
    if ours and theirs and not np.allclose(theirs, ours, rtol=1e-2, atol=1e-5):
        return "its copy of the embedding differs from the target's"
    return None


def _published_draft(target: Converted) -> str | None:
    return next((drafts[0] for name, drafts in DRAFTS.items() if _is_named(target, name)), None)


def _is_named(model: Converted, name: str) -> bool:
    names = (model.name, model.config.source_name, model.weights.source_name)
    return _model_name(name) in map(_model_name, names)


def _model_name(location: str) -> str:
    """What a hub id, a mirror, a folder and a converted copy of one model have in common."""
    path = re.sub(r"/snapshots/\w+|@(refs/pr/)?[^/]+$|/[^/]*config\.json$", "", location.lower())
    name = _GGUF_ENDING.sub("", re.split("/|--", path.rstrip("/"))[-1])
    name = _QUANTIZED_ENDING.sub("", name)
    return re.sub(r"^meta-|-hf\b|-q\d+b?f\d+(_\d)?|-mlc$|[\W_]", "", name)
