"""The quantization of each of a model's matrices."""

from collections.abc import Mapping
from dataclasses import dataclass

from mlcspec.artifact.layout import Quantization, find_quantization
from mlcspec.errors import MlcspecError
from mlcspec.loaders.spec import ModelSpec


@dataclass(frozen=True)
class Precision:
    """Stored as `quantization` and `exceptions`. Version 1 had only the first."""

    usual: Quantization
    exceptions: tuple[tuple[str, Quantization], ...] = ()  # sorted, and none is `usual`

    @staticmethod
    def find(usual: "Precision | str", exceptions: Mapping[str, str] | None = None) -> "Precision":
        """From a quantization's name, and those of the matrices that have another."""
        if isinstance(usual, Precision):
            return usual
        default = find_quantization(usual)
        listed = sorted((exceptions or {}).items())
        found = ((matrix, find_quantization(name)) for matrix, name in listed)
        return Precision(default, tuple(pair for pair in found if pair[1] != default))

    def __str__(self) -> str:
        others = ", ".join(f"{matrix} at {kind.name}" for matrix, kind in self.exceptions)
        return f"{self.usual.name} with {others}" if others else self.usual.name

    @property
    def exception_names(self) -> dict[str, str]:
        return {matrix: kind.name for matrix, kind in self.exceptions}

    @property
    def quantizations(self) -> set[Quantization]:
        return {self.usual, *(kind for _, kind in self.exceptions)}

    def of(self, tensor: str) -> Quantization:
        return dict(self.exceptions).get(tensor, self.usual)

    def check(self, spec: ModelSpec) -> None:
        matrices = {name for name, tensor in spec.tensors().items() if tensor.role == "matrix"}
        if unknown := self.exception_names.keys() - matrices:
            raise MlcspecError(
                f"A quantization is given for {min(unknown)}, but the model has no such matrix. "
                "docs/formats.md lists their names."
            )
