"""An adapter's tensors, checked against its settings and sorted by what they change."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from mlcspec.errors import MlcspecError
from mlcspec.loaders.checkpoint import FLOAT_TYPES
from mlcspec.loaders.files.safetensors_file import read_safetensors
from mlcspec.loaders.files.source import ADAPTER_CONFIG, Source
from mlcspec.loaders.files.torch_file import read_torch_file
from mlcspec.loaders.lora.merged import LowRank, NewRows
from mlcspec.loaders.lora.settings import LoraSettings, plain_name

READERS = {"adapter_model.safetensors": read_safetensors, "adapter_model.bin": read_torch_file}

_PART = re.compile(r"(.+?)\.((?:lora_|token_adapter\.trainable_).*)")
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save)(?=\.|$)")
_TOWERS = re.compile(
    r"((vision|audio)_tower|multi_modal_projector|visual|embed_(audio|vision))\..*"
)
_STACKS = ("gate_up_proj", "down_proj")  # as PEFT wraps them, from the inside out


@dataclass
class LoraAdapter:
    """Everything is under the plain name of the tensor that it changes."""

    name: str
    settings: LoraSettings
    # These replace the base's tensors: the first a tied twin as well, the second not.
    resaved: dict[str, NDArray[Any]] = field(default_factory=dict)
    copies: dict[str, NDArray[Any]] = field(default_factory=dict)
    low_rank: dict[str, LowRank] = field(default_factory=dict)
    column_lengths: dict[str, NDArray[Any]] = field(default_factory=dict)
    new_rows: dict[str, NewRows] = field(default_factory=dict)
    added: dict[str, NDArray[np.float32]] = field(default_factory=dict)  # to biases

    @staticmethod
    def read(source: Source, with_towers: bool = False) -> "LoraAdapter":
        adapter = LoraAdapter(source.name, LoraSettings(source))
        file = next((name for name in READERS if name in source.names()), "")
        if not (path := source.file(file)):
            raise MlcspecError(
                f"{source.name} has an {ADAPTER_CONFIG}, but no {' or '.join(READERS)}. "
                f"{source.advice_if_incomplete}"
            )
        if not (tensors := READERS[file](path)):
            adapter.reject(f"{file} holds no tensors")
        modules: dict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
        for key, tensor in tensors.items():
            name = key.removeprefix("base_model.model.")
            if _TOWERS.fullmatch(plain_name(name)) and not with_towers:
                continue
            if tensor.dtype.name not in FLOAT_TYPES or not tensor.size:
                adapter.reject(f"{name} is {list(tensor.shape)} of {tensor.dtype}")
            if part := _PART.fullmatch(name):
                modules[part[1]][part[2].removesuffix(".weight")] = tensor
            else:
                adapter._save(name, tensor)
        for module, parts in modules.items():
            adapter._adapt(module, parts, is_inner=f"{module}.base_layer" not in modules)
            for left in parts:
                adapter.reject(f"{module}.{left} is not a part of LoRA as its config describes it")
        return adapter

    @property
    def changed(self) -> set[str]:
        return {*self.resaved, *self.copies, *self.low_rank, *self.new_rows}

    def reject(self, fault: str) -> NoReturn:
        raise MlcspecError(
            f"In {self.name}, {fault}. Check that {ADAPTER_CONFIG} and the tensors are of the same "
            "adapter, or save it again with PEFT."
        )

    def _save(self, stored: str, tensor: NDArray[Any]) -> None:
        name = plain_name(_WRAPPERS.sub("", stored))
        is_base = ".original_module." in stored or not self.settings.saves(name.rpartition(".")[0])
        (self.resaved if is_base else self.copies)[name] = tensor

    def _adapt(self, wrapped: str, parts: dict[str, NDArray[Any]], is_inner: bool) -> None:
        """Takes what it understands out of `parts`."""
        settings, module = self.settings, _WRAPPERS.sub("", wrapped)
        name = f"{plain_name(module)}.weight"
        if (rows := parts.pop("token_adapter.trainable_tokens_delta", None)) is not None:
            ids = np.array(settings.token_ids(module), np.intp)
            if rows.ndim != 2 or len(rows) != len(ids):
                self.reject(f"{module} has other rows than trainable_token_indices lists")
            self.new_rows[name] = NewRows(ids, rows)
            return
        is_table = "lora_embedding_A" in parts
        down, up = (self._take(module, parts, f"lora_{'embedding_' * is_table}{x}") for x in "AB")
        if down.ndim != 2 or up.ndim != 2 or len(down) != up.shape[1]:
            self.reject(f"{module} has the factors {list(up.shape)} and {list(down.shape)}")
        stacks = [stack for stack in _STACKS if settings.targets_parameter(f"{module}.{stack}")]
        if stacks and module.endswith("experts"):
            self.low_rank |= self._experts(module, stacks[0 if is_inner else -1], up, down)
            return
        is_parameter = settings.targets_parameter(f"{module}.weight")
        if not (is_parameter or settings.targets(module)):
            self.reject(f"{module} is adapted, but its config leaves that module out")
        key = module + ".weight" * is_parameter
        if len(down) != settings.rank(key):
            self.reject(f"{module} has the rank {len(down)}, not {settings.rank(key)}")
        lengths, scale = None, settings.scale(key)
        if settings.use_dora:
            lengths = self._take(module, parts, "lora_magnitude_vector", len(up))
        elif "lora_B.bias" in parts:
            bias = self._take(module, parts, "lora_B.bias", len(up)).astype(np.float32)
            self.added[f"{plain_name(module)}.bias"] = bias * np.float32(scale)
        if is_table and lengths is not None:
            self.column_lengths[name] = lengths
        self.low_rank[name] = (
            LowRank(down.T, up.T, scale) if is_table else LowRank(up, down, scale, lengths)
        )

    def _experts(
        self, module: str, stack: str, up: NDArray[Any], down: NDArray[Any]
    ) -> Iterator[tuple[str, LowRank]]:
        """`down` holds the experts one below the other, and `up` has them interleaved."""
        key = f"{module}.{stack}"
        rank, scale = self.settings.rank(key), self.settings.scale(key)
        count, kinds = len(down) // rank, stack.removesuffix("_proj").split("_")
        if len(down) % rank or len(up) % len(kinds):
            self.reject(f"{key} has factors that are not of the rank {rank}")
        for index, own in enumerate(np.split(down, count)):
            for kind, part in zip(kinds, np.split(up[:, index::count], len(kinds)), strict=True):
                yield f"{plain_name(module)}.{index}.{kind}_proj.weight", LowRank(part, own, scale)

    def _take(
        self, module: str, parts: dict[str, NDArray[Any]], part: str, size: int = 0
    ) -> NDArray[Any]:
        if part not in parts:
            self.reject(f"{module} lacks its {part}")
        if size and parts[part].shape != (size,):
            self.reject(f"{module}.{part} is {list(parts[part].shape)}, not [{size}]")
        return parts.pop(part)
