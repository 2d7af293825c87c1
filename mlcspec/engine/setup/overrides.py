"""`--overrides`: the engine's sizes, as MLC-LLM's users spell them."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from mlcspec.errors import MlcspecError
from mlcspec.log import logger

_ALIASES = {
    "max_batch_size": "max_num_sequence",
    "max_total_sequence_length": "max_total_seq_length",
    "max_single_sequence_length": "context_window_size",
}
# key: why it cannot matter
_MOOT = {
    "opt": "every build is fully optimized",
    "max_history_size": "a recurrent model rolls back by replay, and keeps no history",
    "kv_cache_page_size": "the KV cache is allocated token by token",
    "prefix_cache_max_num_recycling_seqs": "cached prefixes stay until their memory is needed",
    "prefix_cache_mode": "as in MLC-LLM, only --prefix-cache-mode sets it",
    "prefill_mode": "prefill is always chunked and batched with decoding",
}
# key: (the values that turn it off, why no other can work)
_UNSUPPORTED = {
    "sliding_window_size": (("-1",), "a model always attends through the window in its config"),
    "attention_sink_size": (("-1", "0"), "attention sinks would change the model's answers"),
    "tensor_parallel_shards": (("1",), "a model cannot be split over several GPUs yet"),
    "pipeline_parallel_stages": (("1",), "a model cannot be split over several GPUs yet"),
    "disaggregation": (("0", "false"), "prefill and decoding run in one process"),
}


def _unless(automatic: str) -> BeforeValidator:
    """`automatic` is the value by which MLC-LLM means "choose for me"."""
    return BeforeValidator(lambda value: None if value == automatic else value)


_Size = Annotated[int | None, _unless("-1")]


class Validated(BaseModel):
    """Settings that a user gave. A wrong one raises MlcspecError, with its name."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            fault = error.errors()[0]
            name, rule = fault["loc"][0], fault["msg"].removeprefix("Input ")
            if fault["type"] == "extra_forbidden":
                raise unknown_key(str(name), "an option", type(self).model_fields) from None
            raise MlcspecError(f"{name} is {fault['input']!r}, but it {rule}.") from None

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)


class Overrides(Validated):
    """None leaves the choice to the engine. Slots and positions are int32."""

    max_num_sequence: _Size = Field(default=None, ge=1, le=65536)
    max_total_seq_length: _Size = Field(default=None, ge=2, lt=2**31)
    context_window_size: _Size = Field(default=None, ge=2, lt=2**31)
    prefill_chunk_size: _Size = Field(default=None, ge=1, lt=2**31)
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    spec_draft_length: Annotated[int | None, _unless("0")] = Field(default=None, ge=1, le=1023)
    spec_tree_width: int | None = Field(default=None, ge=1, le=64)
    spec_tree_nodes: int | None = Field(default=None, ge=2, le=1024)
    threads: int | None = Field(default=None, ge=1, le=1024)

    @classmethod
    def parse(cls, overrides: "str | Mapping[str, Any] | Overrides | None") -> Self:
        """From `key=value;key=value`, or a mapping of the same."""
        given = vars(overrides) if isinstance(overrides, Overrides) else overrides
        values: dict[str, Any] = {}
        for spelling, value in _settings(given, [*cls.model_fields, *_ALIASES]):
            key = _ALIASES.get(spelling, spelling)
            if values.setdefault(key, str(value)) != str(value):
                raise MlcspecError(f"{key} is set twice, to {values[key]} and {value}. Keep one.")
        return cls(**values)


def check_compile_overrides(overrides: str | Mapping[str, Any] | None) -> None:
    """A library serves every size, so no override changes it; say where each one belongs."""
    sizes = ("context_window_size", "prefill_chunk_size", "max_batch_size")
    for key, value in _settings(overrides, sizes):
        Overrides.parse({key: value})
        logger.info(
            f"{key} has no effect on compile: one library serves every size. "
            "Give it to gen_config, or to serve in --overrides."
        )


def _settings(
    overrides: str | Mapping[str, Any] | None, keys: Collection[str]
) -> Iterator[tuple[str, Any]]:
    """The settings among `keys`. Every other one gets a note or a refusal."""
    pairs = _split(overrides) if isinstance(overrides, str) else (overrides or {}).items()
    for key, value in pairs:
        if value is None:
            continue
        if key in keys:
            yield key, value
        elif key in _MOOT:
            logger.info(f"{key} has no effect here: {_MOOT[key]}.")
        elif key in _UNSUPPORTED:
            off, reason = _UNSUPPORTED[key]
            if str(value).lower() not in off:
                raise MlcspecError(f"{key}={value} is not supported: {reason}. Leave it out.")
            logger.info(f"{key}={value} has no effect here: it is the only supported setting.")
        else:
            raise unknown_key(str(key), "an override of this command", keys)


def unknown_key(key: str, what: str, keys: Collection[str]) -> MlcspecError:
    close = difflib.get_close_matches(key, keys, n=1, cutoff=0.7)
    fix = f"Did you mean {close[0]}?" if close else f"Use {', '.join(keys)}."
    return MlcspecError(f"{key!r} is not {what}. {fix}")


def _split(text: str) -> Iterator[tuple[str, str]]:
    for item in filter(str.strip, text.split(";")):
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value or ("=" in value and key != "opt"):
            raise MlcspecError(
                f"The override {item.strip()!r} is not of the form key=value. "
                'Separate several with semicolons, in quotes: "max_num_sequence=6;threads=4".'
            )
        yield key, value
