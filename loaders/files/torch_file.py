"""PyTorch's zip checkpoints, mapped without torch.

A pickle is a program. This reader does not run it: it follows the few instructions that build plain
containers, and recognises the calls that describe a tensor without calling anything.
"""

import math
import pickletools
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from mlcspec.errors import MlcspecError

_STORAGES = {
    "torch.DoubleStorage": np.float64,
    "torch.FloatStorage": np.float32,
    "torch.HalfStorage": np.float16,
    "torch.BFloat16Storage": ml_dtypes.bfloat16,
    "torch.LongStorage": np.int64,
    "torch.IntStorage": np.int32,
    "torch.ShortStorage": np.int16,
    "torch.CharStorage": np.int8,
    "torch.ByteStorage": np.uint8,
    "torch.BoolStorage": np.bool_,
}
_DICT = "collections.OrderedDict"
_TENSOR = "torch._utils._rebuild_tensor_v2"
_PARAMETER = "torch._utils._rebuild_parameter"
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_OPERAND_COUNTS = {
    **dict.fromkeys(("TUPLE1", "APPEND", "BINPERSID", "BUILD"), 1),
    **dict.fromkeys(("TUPLE2", "SETITEM", "STACK_GLOBAL", "REDUCE"), 2),
    "TUPLE3": 3,
}
# What an instruction raises on operands of the wrong kind, and zipfile on a broken archive.
_MALFORMED = (
    *(ValueError, LookupError, TypeError, AttributeError, OverflowError),
    *(zipfile.BadZipFile, struct.error, NotImplementedError, OSError),
)
_MOST_AXES = 64  # NumPy's limit. Multiplying a great many sizes would take minutes
_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")


@dataclass(frozen=True)
class _Global:
    name: str


def read_torch_file(path: Path, unnamed: str | None = None) -> dict[str, NDArray[Any]]:
    """`unnamed` is the name of a tensor that was saved alone, if the file may be such."""
    try:
        with zipfile.ZipFile(path) as archive:
            state = _PickleReader(path, archive).run()
    except _MALFORMED as error:
        with path.open("rb") as file:
            if _LEGACY_MAGIC in file.read(32):
                raise MlcspecError(
                    f"{path} is in the legacy format of PyTorch before 1.6, which is not "
                    "supported. Load it with torch and save it again, or as safetensors."
                ) from None
        raise MlcspecError(
            f"{path} is truncated or damaged ({error}). Download it again."
        ) from error
    if unnamed and isinstance(state, np.ndarray):
        return {unnamed: state}
    if isinstance(state, dict) and isinstance(state.get("state_dict"), dict):
        state = state["state_dict"]
    entries = state.items() if isinstance(state, dict) else ()
    tensors = {str(name): value for name, value in entries if isinstance(value, np.ndarray)}
    if not tensors:
        raise MlcspecError(f"{path} holds no named tensors. Save the model's state_dict().")
    return tensors


class _PickleReader:
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path, self.archive = path, archive
        self.data: NDArray[np.uint8] = np.asarray(np.memmap(path, np.uint8, "r"))
        self.root = archive.namelist()[0].partition("/")[0]

    def run(self) -> Any:
        if f"{self.root}/byteorder" in self.archive.namelist():
            _require(bytes(self._entry("byteorder")) == b"little", "it is big-endian")
        stack: list[Any] = []
        outer_stacks: list[list[Any]] = []
        memo: dict[Any, Any] = {}
        for opcode, argument, _ in pickletools.genops(bytes(self._entry("data.pkl"))):
            name = opcode.name
            if name in ("TUPLE", "APPENDS", "SETITEMS"):
                items, stack = stack, outer_stacks.pop()
            elif count := _OPERAND_COUNTS.get(name):
                items = [stack.pop() for _ in range(count)][::-1]
            match name:
                case "PROTO" | "FRAME" | "STOP" | "BUILD":  # a state dict's BUILD adds _metadata
                    pass
                case _ if name in _LITERALS:
                    stack.append(argument)
                case _ if name in _CONSTANTS:
                    stack.append(_CONSTANTS[name])
                case "EMPTY_DICT":
                    stack.append({})
                case "EMPTY_LIST":
                    stack.append([])
                case "MARK":
                    outer_stacks.append(stack)
                    stack = []
                case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                    stack.append(tuple(items))
                case "APPEND" | "APPENDS":
                    list.extend(stack[-1], items)
                case "SETITEM" | "SETITEMS":
                    _require(all(type(key) in (str, int) for key in items[::2]), "a key is no name")
                    dict.update(stack[-1], zip(items[::2], items[1::2], strict=True))
                case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                    memo[len(memo) if argument is None else argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case "GLOBAL":
                    stack.append(self._global(str(argument).replace(" ", ".")))
                case "STACK_GLOBAL":
                    stack.append(self._global(".".join(items)))
                case "BINPERSID":
                    _require(type(items[0]) is tuple, "a storage is malformed")
                    stack.append(self._storage(*items[0]))
                case "REDUCE":
                    stack.append(_call(*items))
                case _:
                    raise self._refusal(f"the pickle instruction {name}")
        return stack.pop()

    def _global(self, name: str) -> _Global:
        if name not in (_DICT, _TENSOR, _PARAMETER, *_STORAGES):
            raise self._refusal(name)
        return _Global(name)

    def _storage(
        self, _tag: str, kind: _Global, key: str, _device: str, count: int
    ) -> NDArray[Any]:
        _require(type(key) is str and type(count) is int, "a storage is malformed")
        values: NDArray[Any] = self._entry(f"data/{key}").view(_STORAGES[kind.name])
        _require(len(values) == count, f"storage {key} has the wrong length")
        return values

    def _entry(self, name: str) -> NDArray[np.uint8]:
        info = self.archive.getinfo(f"{self.root}/{name}")
        if info.compress_type != zipfile.ZIP_STORED:
            raise MlcspecError(
                f"{self.path} was compressed after saving, so it cannot be mapped. "
                "Use the file as torch.save wrote it."
            )
        # Only the local header knows the padding that aligns the data.
        magic, *lengths = struct.unpack_from("<4s22xHH", self.data.data, info.header_offset)
        start = info.header_offset + 30 + sum(lengths)
        entry = self.data[start : start + info.file_size]
        _require(magic == b"PK\3\4" and len(entry) == info.file_size, f"{name} is cut short")
        return entry

    def _refusal(self, what: str) -> MlcspecError:
        return MlcspecError(
            f"{self.path} uses {what[:80]}, but only tensors and plain containers are read, so "
            "that a file cannot run code. Save the state_dict() alone, or as safetensors."
        )


def _call(function: _Global, arguments: tuple[Any, ...]) -> Any:
    if function.name == _DICT and arguments == ():
        return {}
    if function.name == _PARAMETER:
        return arguments[0]
    _require(function.name == _TENSOR, f"{function.name} is called")
    storage, offset, shape, strides = arguments[:4]
    _require(len(shape) == len(strides) <= _MOST_AXES, "a bad shape")
    _require(all(type(n) is int and n >= 0 for n in (offset, *shape, *strides)), "a bad shape")
    last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    fits = math.prod(shape) <= storage.size and (0 in shape or last < storage.size)
    _require(fits, "a tensor reaches outside its storage")
    size = storage.itemsize
    strides = [stride * size for stride in strides]
    return np.ndarray(shape, storage.dtype, storage.view(np.uint8), offset * size, strides)


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
