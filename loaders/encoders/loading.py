"""From a source to an encoder: its family's layers, and then what makes a vector or a score."""

import re
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from mlcspec.errors import MlcspecError
from mlcspec.loaders.arrays import LazyArray
from mlcspec.loaders.checkpoint import Checkpoint, Tensor, Tensors
from mlcspec.loaders.encoders.bert import Bert, XlmRoberta
from mlcspec.loaders.encoders.family import HeadLayer, Reader
from mlcspec.loaders.encoders.modernbert import ModernBert
from mlcspec.loaders.encoders.modules import (
    MODULES_NAME,
    Modules,
    is_cross_encoder,
    score_activation,
)
from mlcspec.loaders.encoders.qwen import Qwen3Encoder
from mlcspec.loaders.families.decoder import Taken
from mlcspec.loaders.families.registry import LANGUAGE_MODEL_TYPES
from mlcspec.loaders.fields import ConfigFields
from mlcspec.loaders.files.safetensors_file import read_safetensors
from mlcspec.loaders.files.source import Source
from mlcspec.loaders.files.torch_file import read_torch_file
from mlcspec.loaders.files.weight_files import WeightFiles
from mlcspec.loaders.lora.adapted import Adapted, parts_of
from mlcspec.loaders.quantized.methods import read_scheme
from mlcspec.spec.encoder import Dense
from mlcspec.spec.model import ModelSpec

ENCODERS = {family.model_type: family for family in (Bert, XlmRoberta, ModernBert, Qwen3Encoder)}
_PREFIX = "{prefix}"  # in a head's names, until the tensors show whether there is one
_OLD_NORMS = {"gamma": "weight", "beta": "bias"}  # the first BERTs' names
_MODULE_FILES = {"model.safetensors": read_safetensors, "pytorch_model.bin": read_torch_file}


def is_encoder(source: Source) -> bool:
    source = parts_of(source)[0]
    config = {} if source.gguf_parts else source.json("config.json") or {}
    family, has_modules = str(config.get("model_type")), MODULES_NAME in source.names()
    if family == Qwen3Encoder.model_type:
        return has_modules or _classifies(config) or _is_plain_reranker(source)
    return family in ENCODERS or (has_modules and family not in LANGUAGE_MODEL_TYPES)


class EncoderLoader:
    """Making one reads `spec`, and fetches no weights."""

    def __init__(self, source: Source, config: ConfigFields, model_type: str) -> None:
        if (name := config.text("model_type")) not in ENCODERS:
            raise MlcspecError(
                f"{config.origin} describes a {name} model, which is not supported. The types "
                f"that embed or rerank are {', '.join(ENCODERS)}."
            )
        if model_type not in ("auto", "llama", name):
            raise MlcspecError(
                f"{source.name} embeds or reranks, and is no draft head. Leave --model-type out."
            )
        if isinstance(source, Adapted):
            raise MlcspecError(
                f"{source.base.name} embeds or reranks, and adapters are merged only into models "
                "that generate. Merge it with PEFT's merge_and_unload, and give the result."
            )
        self._source, self._config, self._family = source, config, ENCODERS[name](config)
        self._modules = modules = Modules.read(source)
        body = self._family.spec()
        assert body.encoder
        reranks = is_cross_encoder(source)
        if not modules.pooling:
            reranks = self._complete(is_causal=body.encoder.causal)
        head = [layer.dense for layer in modules.head]
        if reranks:
            head = self._scoring(head)
        config.check()
        encoder = replace(
            body.encoder,
            pooling=modules.pooling,
            pools_prompt=modules.pools_prompt,
            head=tuple(head),
            normalized=modules.normalized,
            reranks=reranks,
        )
        self.spec: ModelSpec = replace(body, encoder=encoder)

    def _complete(self, is_causal: bool) -> bool:
        """Adds the pooling and the head that no module states. Whether they make a reranker."""
        modules, config = self._modules, self._config
        if _classifies(config.values):
            labels = len(config.section("id2label").values) or config.size("num_labels", 2)
            if labels != 1:
                config.reject("id2label", f"has {labels} labels, but a reranker gives one score")
            pooling, modules.head = self._family.classifier(_PREFIX)
        elif is_causal:
            modules.answers = modules.answers or _yes_and_no(self._source)
            pooling, modules.head = "lasttoken", [HeadLayer(Dense(1), "lm_head")]
        else:
            pooling = "mean"
        modules.pooling = (pooling,)
        return bool(modules.head)

    def _scoring(self, head: list[Dense]) -> list[Dense]:
        if head[-1:] != [Dense(1)]:
            raise MlcspecError(
                f"{self._source.name} is a cross-encoder that does not end in one plain score, so "
                "it cannot rerank."
            )
        return [*head[:-1], Dense(1, score_activation(self._source, self._config))]

    def checkpoint(self) -> Checkpoint:
        source, family, spec = self._source, self._family, self.spec
        scheme = read_scheme(source)
        arrays = scheme.joined(WeightFiles(source).arrays, source.name) | self._module_arrays()
        tensors = Tensors({_renamed(name): array for name, array in arrays.items()}, source.name)
        tensors.ignore(*scheme.needless(arrays), *family.unused)
        prefix = tensors.prefix_of(f"{family.table}.weight", "", family.prefix)
        shapes = {name: tensor.shape for name, tensor in spec.tensors().items()}
        taken = family.take(Reader(tensors, shapes, prefix), spec)
        if self._modules.answers:
            taken |= self._difference_of_logits(tensors, taken["embedding"])
        else:
            taken |= self._head(Reader(tensors, shapes), prefix)
        tensors.check()
        return Checkpoint(spec, tuple(self._config.notes), None, taken)

    def _module_arrays(self) -> dict[str, LazyArray]:
        arrays: dict[str, LazyArray] = {}
        for folder in filter(None, (each.linear.rpartition("/")[0] for each in self._modules.head)):
            for name, read in _MODULE_FILES.items():
                if path := self._source.file(f"{folder}/{name}"):
                    arrays |= {f"{folder}/{name}": array for name, array in read(path).items()}
                    break
        return arrays

    def _head(self, reader: Reader, prefix: str) -> Taken:
        taken: Taken = {}
        for index, layer in enumerate(self._modules.head):
            for name, module in (("dense", layer.linear), ("norm", layer.norm)):
                if module := module.replace(_PREFIX, prefix):
                    biased = f"{module}.bias" in reader.tensors
                    taken |= reader.take(f"head.{index}.{name}", module, biased=biased)
        return taken

    def _difference_of_logits(self, tensors: Tensors, embedding: Tensor) -> Taken:
        """It takes one row, in place of the whole output matrix."""
        vocab, hidden, answers = (
            self.spec.vocab_size or 0,
            self.spec.hidden_size,
            self._modules.answers,
        )
        if max(answers) >= vocab:
            raise MlcspecError(
                f"{self._source.name} scores by token {max(answers)}, but has only {vocab} tokens."
            )
        is_tied = self._config.flag("tie_word_embeddings") and "lm_head.weight" not in tensors
        output = embedding if is_tied else tensors.take("lm_head.weight", vocab, hidden)
        rows = output.spans((token, token + 1) for token in answers)
        return {
            "head.0.dense": rows.changed(lambda both: both[:1] - both[1:].sum(0)),
            "head.0.dense_bias": Tensor((np.zeros(1, np.float32),)),
        }


def _classifies(config: dict[str, object]) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def _is_plain_reranker(source: Source) -> bool:
    """As first published, nothing but its name tells it from a chat model."""
    name = source.name if source.revision else "/".join(PurePath(source.place).parts[-3:])
    return bool(re.search(r"qwen3-reranker[^/]*(/snapshots/\w+)?$", name, re.IGNORECASE))


def _yes_and_no(source: Source) -> tuple[int, ...]:
    try:
        vocabulary = (source.json("tokenizer.json") or {})["model"]["vocab"]
        return int(vocabulary["yes"]), int(vocabulary["no"])
    except (KeyError, TypeError, ValueError):
        raise MlcspecError(
            f'{source.name} scores by the tokens "yes" and "no", but has no tokenizer.json with '
            f"them. {source.advice_if_incomplete}"
        ) from None


def _renamed(name: str) -> str:
    module, _, kind = name.rpartition(".")
    return f"{module}.{_OLD_NORMS[kind]}" if kind in _OLD_NORMS else name
