"""The convert_weight stage: a published checkpoint in, weights.safetensors out."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from mlcspec.artifact.layout import find_quantization
from mlcspec.artifact.precision import Precision
from mlcspec.artifact.weights import WEIGHTS_NAME, Header
from mlcspec.host.files import replacing
from mlcspec.loaders import load, mlc_quantization
from mlcspec.loaders.checkpoint import Checkpoint
from mlcspec.loaders.source import Source
from mlcspec.loaders.spec import ModelSpec
from mlcspec.stages.encode import Encoder
from mlcspec.stages.output import check_output

log = logging.getLogger("mlcspec")

_MOST_THREADS = 32  # each holds some tens of megabytes


def convert_weight(
    source: Source | str | Path,
    quantization: Precision | str,
    output: Path,
    model_type: str = "auto",
) -> ModelSpec:
    precision = Precision.find(quantization)
    source, output = Source.find(source), Path(output).expanduser()
    check_output(output, source)
    checkpoint = load(source, model_type)
    precision.check(checkpoint.spec)
    for note in checkpoint.notes:
        log.info(note)
    if (given := mlc_quantization(source)) and find_quantization(given).bits < precision.usual.bits:
        log.warning(f"{source.name} is already {given}; {precision} adds size, not precision.")

    header = Header(
        checkpoint.spec,
        precision,
        source.name,
        checkpoint.base_model,
        _sample_embedding(checkpoint),
    )
    with replacing(output / WEIGHTS_NAME) as temporary:
        _write(temporary, header, checkpoint)
        header.seal(temporary)
    return checkpoint.spec


def _write(path: Path, header: Header, checkpoint: Checkpoint) -> None:
    start, offsets, size = header.encode()
    jobs = []
    for name, spec in checkpoint.spec.tensors().items():
        tensor = checkpoint.tensors[name]
        label = f"In {header.source_name}, {tensor.label or name}"
        pieces = Encoder(tensor, spec, header.precision.of(name), label).pieces()
        jobs += [(offsets[name] + offset, encode) for offset, encode in pieces]

    def run(job: tuple[int, Callable[[], NDArray[Any]]]) -> None:
        offset, encode = job
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(np.ascontiguousarray(encode()).data)

    with path.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, size)  # a full disk shows now, not minutes from now
        file.write(start)
    console = Console(stderr=True)
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
    try:
        for _ in track(
            pool.map(run, jobs),
            f"Converting to {header.precision.usual.name}",
            total=len(jobs),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        ):
            pass
    finally:
        pool.shutdown(cancel_futures=True)


def _sample_embedding(checkpoint: Checkpoint) -> list[float] | None:
    """The same places whatever the vocabulary was padded to; in a real one, common words."""
    table = checkpoint.embedding
    if not isinstance(table, np.ndarray) or table.ndim != 2 or not table.size:
        return None
    rows = np.array([278, 450, 1001, 2002]) % (4096 if len(table) >= 4096 else min(len(table), 256))
    sample: list[float] = table[rows, :8].astype(np.float32).ravel().tolist()
    return sample
