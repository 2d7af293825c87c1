"""Telling checkpoints apart by their tensors: a head's config often calls itself a Llama."""

import re
from collections.abc import Collection

from mlcspec.errors import MlcspecError
from mlcspec.loaders.encoders.loading import ENCODERS
from mlcspec.loaders.families.registry import LANGUAGE_MODEL_TYPES
from mlcspec.loaders.fields import ConfigFields
from mlcspec.spec.draft_methods import ALIASES, METHODS, WHOLE_MODEL

HEAD_TYPES = sorted(
    {kind for kind, method in METHODS.items() if method.tensor_pattern} | {*ALIASES}
)
MODEL_TYPES = ("auto", *sorted({*LANGUAGE_MODEL_TYPES, *ENCODERS}), *HEAD_TYPES)


def kinds_in(names: Collection[str]) -> list[str]:
    """Two only for a model that was saved together with its Medusa heads."""
    has_model = any(name.removeprefix("model.") == "embed_tokens.weight" for name in names)
    for kind, method in METHODS.items():
        if method.tensor_pattern and any(
            re.fullmatch(method.tensor_pattern, name) for name in names
        ):
            return [WHOLE_MODEL, kind] if has_model and method.kv == "none" else [kind]
    return [WHOLE_MODEL]


def names_a_block_draft(config: ConfigFields) -> bool:
    """Before any tensor is fetched, its config could otherwise pass for a small Qwen3's."""
    architectures = str(config.values.get("architectures"))
    return config.has("dflash_config") or bool(re.search("DFlash|DSpark", architectures))


def choose_kind(found: list[str], model_type: str, source_name: str) -> str:
    stated = WHOLE_MODEL if model_type in LANGUAGE_MODEL_TYPES else model_type
    stated = ALIASES.get(stated, stated)
    for kind in found:
        if stated in ("auto", kind, METHODS[kind].model_type):
            return kind
    actual, wanted = METHODS[found[0]], METHODS[stated]
    mistake = f"{source_name} is {actual.description}, not {wanted.description}"
    if found[0] != WHOLE_MODEL:
        raise MlcspecError(
            f"{mistake}. Use --model-type {actual.model_type}, or leave the flag out."
        )
    raise MlcspecError(
        f"{mistake}: convert it without --model-type. A draft head is a separate, small "
        f"checkpoint, trained for one base model (such as {wanted.example}); download the one "
        f"published for yours, and give that with --model-type {model_type}."
    )
