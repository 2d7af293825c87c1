"""A GGUF file's tokens, and what llama.cpp takes them to mean."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gguf import TokenType

from mlcspec.errors import MlcspecError
from mlcspec.loaders.fields import ConfigFields
from mlcspec.loaders.gguf.header import Strings
from mlcspec.loaders.gguf.model import GgufModel

_PREFIX = "tokenizer.ggml"
# The converter keeps one id of a model's list of them, so the others are known by their texts.
_ENDINGS = {
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<EOT>", "▁<EOT>", "<\uff5cend▁of▁sentence\uff5c>"),
}
_HARMONY_ENDINGS = {"<|return|>", "<|call|>", "<|endoftext|>"}  # after <|end|>, a reply goes on
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


@dataclass(frozen=True)
class Vocabulary:
    model: GgufModel

    @cached_property
    def settings(self) -> ConfigFields:
        return self.model.fields(_PREFIX)

    @cached_property
    def tokens(self) -> list[str]:
        """Ollama's files may list more than the model has."""
        table = self.model.tensors.get("token_embd.weight")
        return self.texts("tokens")[: table.shape[0] if table else None]

    @cached_property
    def types(self) -> list[int]:
        types = self.numbers("token_type", TokenType.NORMAL)
        for index, text in enumerate(self.tokens):
            if text in _ENDINGS:
                types[index] = TokenType.CONTROL
        return types

    @property
    def stop_ids(self) -> list[int]:
        roles = ("eos",) if self.model.is_gpt_oss else ("eos", "eot", "eom")
        ids = [self.id_of(role) for role in roles]
        if isinstance(listed := self.settings.values.get("eos_token_ids"), list):  # Ollama's
            ids += [each for each in listed if self._is_id(each)]
        endings = _HARMONY_ENDINGS if self.model.is_gpt_oss else _ENDINGS
        ids += [
            index
            for index, text in enumerate(self.tokens)
            if text in endings or (text == "</s>" and self.types[index] == TokenType.CONTROL)
        ]
        return [index for index in dict.fromkeys(ids) if index is not None]

    def id_of(self, role: str) -> int | None:
        usual = _SENTENCEPIECE_IDS.get(role) if self.settings.text("model") == "llama" else None
        index = self.settings.values.get(f"{role}_token_id", usual)
        return index if self._is_id(index) else None

    def texts(self, key: str) -> list[str]:
        if not isinstance(stored := self.model.metadata.get(f"{_PREFIX}.{key}"), Strings):
            raise self.damaged(f"{key} is not there as a list of texts")
        return stored.decoded()

    def numbers(self, key: str, default: float) -> list[Any]:
        """One for each token."""
        count = len(self.tokens)
        stored = self.model.metadata.get(f"{_PREFIX}.{key}", np.full(count, default))
        if not isinstance(stored, np.ndarray) or len(stored) < count:
            raise self.damaged(f"{key} does not have a number for each token")
        return list(stored[:count].tolist())

    def damaged(self, fault: str) -> MlcspecError:
        return MlcspecError(f"In {self.model.origin}, {_PREFIX}.{fault}. Download it again.")

    def _is_id(self, value: Any) -> bool:
        return type(value) is int and 0 <= value < len(self.tokens)
