"""Settings as MLC-LLM's users spell them: overrides, additional models and speculative modes."""

import difflib
import logging
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from mlcspec.errors import MlcspecError

logger = logging.getLogger("mlcspec")

SpeculativeMode = Literal["auto", "disable", "lookup", "small_draft", "eagle", "medusa", "mtp"]

_LARGEST = 2**31 - 1  # slots and positions are int32
# key: (lowest, highest, the value by which MLC-LLM means "choose for me")
_COUNTS = {
    "max_num_sequence": (1, 65536, -1),
    "max_total_seq_length": (2, _LARGEST, -1),
    "context_window_size": (2, _LARGEST, -1),
    "prefill_chunk_size": (1, _LARGEST, -1),
    "spec_draft_length": (1, 1023, 0),
    "spec_tree_width": (1, 64, None),
    "spec_tree_nodes": (2, 1024, None),
    "threads": (1, 1024, None),
}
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


@dataclass(frozen=True)
class Overrides:
    """The engine's sizes. None leaves the choice to it."""

    max_num_sequence: int | None = None
    max_total_seq_length: int | None = None
    context_window_size: int | None = None
    prefill_chunk_size: int | None = None
    gpu_memory_utilization: float | None = None
    spec_draft_length: int | None = None
    spec_tree_width: int | None = None
    spec_tree_nodes: int | None = None
    threads: int | None = None

    @classmethod
    def parse(cls, overrides: "str | Mapping[str, Any] | Overrides | None") -> "Overrides":
        """From `key=value;key=value`, or a mapping of the same."""
        if isinstance(overrides, Overrides):
            overrides = vars(overrides)
        values: dict[str, Any] = {}
        for spelling, value in _settings(overrides, [*vars(cls()), *_ALIASES]):
            key = _ALIASES.get(spelling, spelling)
            number = _count(spelling, value) if key in _COUNTS else _fraction(key, value)
            if values.setdefault(key, number) != number:
                raise MlcspecError(f"{key} is set twice, to {values[key]} and {number}. Keep one.")
        return cls(**values)


def check_compile_overrides(overrides: str | Mapping[str, Any] | None) -> None:
    """A library serves every size, so no override changes it; say where each one belongs."""
    sizes = ("context_window_size", "prefill_chunk_size", "max_batch_size")
    for key, value in _settings(overrides, sizes):
        _count(key, value)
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
            close = difflib.get_close_matches(str(key), keys, n=1, cutoff=0.7)
            fix = f"Did you mean {close[0]}?" if close else f"Use {', '.join(keys)}."
            raise MlcspecError(f"{key!r} is not an override of this command. {fix}")


def _split(text: str) -> Iterator[tuple[str, str]]:
    for item in filter(str.strip, text.split(";")):
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value or ("=" in value and key != "opt"):
            raise MlcspecError(
                f"The override {item.strip()!r} is not of the form key=value. "
                'Separate several with semicolons, in quotes: "max_num_sequence=6;threads=4".'
            )
        yield key, value


def _number(value: Any) -> float:
    """NaN, which lies in no range, for what is not a number."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def _count(key: str, value: Any) -> int | None:
    lowest, highest, automatic = _COUNTS[_ALIASES.get(key, key)]
    number = _number(value)
    if number == automatic:
        return None
    if not (lowest <= number <= highest and number.is_integer()):
        raise MlcspecError(f"{key} must be an integer from {lowest} to {highest}, not {value!r}.")
    return int(number)


def _fraction(key: str, value: Any) -> float:
    if not 0 < (number := _number(value)) <= 1:
        raise MlcspecError(f"{key} must be a number above 0 and at most 1, not {value!r}.")
    return number


def parse_additional_model(
    entry: str | os.PathLike[str] | Sequence[str | os.PathLike[str] | None],
) -> tuple[str, str | None]:
    """(model, library) from "PATH", "PATH,LIB", the older "PATH:LIB", or a pair."""
    if isinstance(entry, str):
        parts: Sequence[str | os.PathLike[str] | None] = _split_model(entry)
    else:
        parts = [entry] if isinstance(entry, os.PathLike) else entry
    if len(parts) not in (1, 2) or not parts[0]:
        raise MlcspecError(f"An additional model is PATH or PATH,LIB, not {entry!r}.")
    library = parts[1] if len(parts) == 2 else None
    return os.fspath(parts[0]), os.fspath(library) if library else None


def _split_model(text: str) -> list[str]:
    """Split at the first comma, unless it belongs to the name of a folder that exists."""
    cuts = [index for index, character in enumerate(text) if character == ","]
    if older := re.fullmatch(r"(.+):[^:]+\.so", text):
        cuts.append(older.end(1))
    cuts.append(len(text))
    existing = (cut for cut in reversed(cuts) if os.path.isdir(os.path.expanduser(text[:cut])))
    cut = next(existing, cuts[0])
    return [text[:cut].strip(), text[cut + 1 :].strip()]


def parse_speculative_mode(name: str) -> SpeculativeMode:
    modes: tuple[SpeculativeMode, ...] = get_args(SpeculativeMode)
    spelling = str(name).strip().lower().replace("-", "_")
    for mode in modes:
        if spelling == mode or (mode == "eagle" and re.fullmatch("eagle_?[123]", spelling)):
            return mode
    raise MlcspecError(f"{name!r} is not a speculative mode. Use one of {', '.join(modes)}.")
