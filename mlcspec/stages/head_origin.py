"""The model that a draft head was trained for: how to find it, and whether the two fit."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from mlcspec import loaders
from mlcspec.artifact.config import CONFIG_NAME, ChatConfig, holds_our_config
from mlcspec.artifact.library import lent_caches
from mlcspec.errors import MlcspecError
from mlcspec.loaders.files.source import Source
from mlcspec.loaders.lora.adapted import find_model
from mlcspec.spec.model import ModelSpec
from mlcspec.stages.published_drafts import target_of
from mlcspec.text.tokenizer.files import TokenizerFiles

# Published heads whose configs name no base model, by a pattern for the head's name.
_PUBLISHED = {
    r"eagle-llama2-chat-(7|13|70)b": r"meta-llama/Llama-2-\1b-chat-hf",
    r"eagle3?-vicuna(?:1\.3)?-(7|13|33)b": r"lmsys/vicuna-\1b-v1.3",
    r"eagle-llama3-instruct-(8|70)b": r"meta-llama/Meta-Llama-3-\1B-Instruct",
    r"eagle3?-llama3\.1-instruct-8b": "meta-llama/Llama-3.1-8B-Instruct",
    r"eagle3-llama3\.3-instruct-70b": "meta-llama/Llama-3.3-70B-Instruct",
    r"eagle3-deepseek-r1-distill-llama-8b": "deepseek-ai/DeepSeek-R1-Distill-Llama-8B",
    r"eagle-qwen2-(7|72)b-instruct": r"Qwen/Qwen2-\1B-Instruct",
    r"medusa-vicuna-(7|13|33)b-v1\.3": r"lmsys/vicuna-\1b-v1.3",
}


@dataclass(frozen=True)
class HeadOrigin:
    name: str
    spec: ModelSpec
    tokenizer: TokenizerFiles

    @classmethod
    def fetch(cls, name: str) -> "HeadOrigin":
        """From a checkpoint, a converted folder or the hub. No weights are downloaded."""
        source = find_model(name)
        if holds_our_config(source):
            config = ChatConfig.open(source.file(CONFIG_NAME) or "")
            name, spec = config.source_name, config.spec
        else:
            name, spec = source.name, loaders.describe(source).spec
        if tokenizer := TokenizerFiles.read(source):
            return cls(name, spec, tokenizer)
        raise MlcspecError(f"{source.name} has no tokenizer.")


def implied_names(head: Source, stated: str | None) -> list[str]:
    """Where a head's base model may be, best first. `stated` is what its config says."""
    names = []
    if stated:
        beside = head.folder and os.path.isdir(head.folder / stated)
        names.append(os.path.realpath(Path(head.name, stated)) if beside else stated)
    for pattern, base in _PUBLISHED.items():
        if match := re.search(pattern, head.name.lower()):
            names.append(match.expand(base))
    return list(dict.fromkeys(filter(None, [*names, target_of(head.name)])))


def size_mismatch(head: ModelSpec, model: ModelSpec) -> str | None:
    """Why the head cannot run on the model, if it cannot."""
    width = head.eagle.target_hidden_size if head.eagle else head.hidden_size
    if width != model.hidden_size:
        return f"the head reads hidden states {width} wide, and the model's are {model.hidden_size}"
    if head.vocab_size not in (None, model.vocab_size):
        return (
            f"the head is for a vocabulary of {head.vocab_size} tokens, "
            f"and the model has {model.vocab_size}"
        )
    if head.method.kv == "target" and lent_caches(model, head) is None:
        return "the assistant reads its model's KV, and this model's has another shape"
    layers, count = head.tapped_layers(model), len(model.layers)
    if count and not all(0 <= layer <= count for layer in layers):
        return (
            f"the head reads the inputs of layers {', '.join(map(str, layers))}, "
            f"and the model has {count} layers"
        )
    return None
