"""Shorthands for writing kernels with TVM's IR builder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

Expr: TypeAlias = Any  # a TIR expression, or a Python number that becomes one
Buffer: TypeAlias = Any


def build_kernel(name: str, body: Callable[..., None], *settings: Any) -> Any:
    """The PrimFunc whose arguments and statements `body(*settings)` declares."""
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_name(name)
        T.func_attr({"global_symbol": name, "tirx.noalias": True})
        body(*settings)
    return builder.get()


def i64(value: Expr) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


def size(name: str) -> Expr:
    """An extent that each call reads from its arguments' shapes."""
    return tirx.Var(name, "int64")


def argument(name: str, shape: Sequence[Expr], dtype: str = "float32") -> Buffer:
    return T.arg(name, T.buffer([i64(extent) for extent in shape], dtype))


def let(value: Expr) -> Expr:
    """Evaluate here, once."""
    return T.Bind(value)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def _type_like(value: Expr, element: str) -> str:
    return element if lanes_of(value) == 1 else f"{element}x{lanes_of(value)}"


def cast(value: Expr, element: str) -> Expr:
    return tirx.Cast(_type_like(value, element), value)


def bits_as(value: Expr, element: str) -> Expr:
    named = value if isinstance(value, tirx.Var) else let(value)  # C sources take its address
    return tirx.reinterpret(_type_like(value, element), named)


def like(value: Expr, constant: float) -> Expr:
    """A constant with the type and lanes of `value`."""
    scalar = tirx.const(constant, str(value.ty.dtype).split("x")[0])
    return scalar if lanes_of(value) == 1 else tirx.Broadcast(scalar, lanes_of(value))
