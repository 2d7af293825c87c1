"""How long a calibration has left, said in the log and drawn on a terminal."""

import math
import statistics
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from mlcspec.log import logger, report_progress
from mlcspec.spec.layers import Experts
from mlcspec.spec.model import ModelSpec

# A core's seconds for a billion weights: to round them, and for each thousand tokens.
_ROUNDING_SECONDS, _READING_SECONDS = 80, 15
_RECENT = 5  # layers whose pace corrects the estimate. Any one may also have waited for a compiler


def tracked_layers(spec: ModelSpec, tokens: int, threads: int, first: int) -> Iterator[int]:
    """The indices from `first` on. A layer counts as done when the next is asked for."""
    expected = [seconds / threads**0.85 for seconds in _core_seconds(spec, tokens)]
    count, left = len(expected), _duration(sum(expected[first:]))
    logger.info(
        f"Resuming the calibration after layer {first} of {count}. It will take {left}."
        if first
        else f"Calibrating on {tokens:,} tokens will take {left}. It keeps the model closer to the "
        "original. If it is stopped, the same command resumes it. To skip it, pass "
        "--calibration none."
    )
    console, paces = Console(stderr=True), list[float]()
    columns = TextColumn("Calibrating"), BarColumn(), TextColumn("{task.description} left")
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(left, total=count, completed=first)
        for index in range(first, count):
            report_progress("calibrating", index, count)
            start = time.monotonic()
            yield index
            paces.append((time.monotonic() - start) / expected[index])
            left = _duration(statistics.median_low(paces[-_RECENT:]) * sum(expected[index + 1 :]))
            bar.update(task, advance=1, description=left)
            ending = f": {left} left" if index + 1 < count else ""
            logger.info(f"Calibrated layer {index + 1} of {count}{ending}.")


def _core_seconds(spec: ModelSpec, tokens: int) -> list[float]:
    """By layer. The output matrix goes with the last."""
    mixtures = (layer.experts or layer.feed for layer in spec.layers)
    chosen = max((each.chosen for each in mixtures if isinstance(each, Experts)), default=1)
    seconds = [0.0] * len(spec.layers)
    output = "embedding" if spec.tied_embeddings else "output"
    for name, matrix in spec.matrices().items():
        if name == output or name.startswith("layers."):
            rounding = 0 if name.endswith("experts_down") else _ROUNDING_SECONDS
            reading = _READING_SECONDS * tokens / 1000 * min(chosen / matrix.stack, 1)
            index = -1 if name == output else int(name.split(".")[1])
            seconds[index] += math.prod(matrix.shape) / 1e9 * (rounding + reading)
    return seconds


def _duration(seconds: float) -> str:
    if seconds < 10:
        return "seconds"
    if seconds < 100:
        return f"about {round(seconds / 5) * 5} seconds"
    return f"about {round(seconds / 60)} minutes"
