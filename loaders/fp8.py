"""Matrices published as 8-bit floats, with a scale for the whole matrix or for each block of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from mlcspec.errors import MlcspecError


@dataclass(frozen=True)
class Fp8:
    values: NDArray[Any]  # [outputs, inputs]
    scales: NDArray[Any]  # [blocks down, blocks across]
    bands: NDArray[Any]  # [outputs]: the row of scales that each row of values takes

    dtype = np.dtype(np.float32)  # of the weights that it stands for

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Fp8":
        return replace(self, values=self.values[rows], bands=self.bands[rows])

    def astype(self, dtype: type[np.float32]) -> NDArray[np.float32]:
        scales = self.scales[self.bands].astype(dtype)
        weights = self.values.astype(dtype)
        weights *= scales.repeat(self.shape[1] // scales.shape[1], axis=1)
        return weights


def with_scales(arrays: Mapping[str, NDArray[Any]], origin: str) -> dict[str, NDArray[Any] | Fp8]:
    """Each FP8 matrix joined with its scales. Activations stay float, so their scales go."""
    joined: dict[str, NDArray[Any] | Fp8] = dict(arrays)
    for name, values in arrays.items():
        if values.dtype != ml_dtypes.float8_e4m3fn or f"{name}_scale_inv" not in arrays:
            continue
        scales = np.atleast_2d(arrays[f"{name}_scale_inv"])
        is_grid = values.ndim == scales.ndim == 2 and values.size and scales.size
        divides = is_grid and not np.remainder(values.shape, scales.shape).any()
        if not divides or "float" not in scales.dtype.name:
            raise MlcspecError(
                f"In {origin}, {name} is {list(values.shape)}, and its scales are "
                f"{list(scales.shape)} of {scales.dtype}, not a float for each of its equal "
                "blocks. Use the model's original float weights."
            )
        bands = np.arange(len(values), dtype=np.int32) // (len(values) // len(scales))
        joined[name] = Fp8(values, scales, bands)
        del joined[f"{name}_scale_inv"]
        joined.pop(f"{name.removesuffix('weight')}activation_scale", None)
    return joined
