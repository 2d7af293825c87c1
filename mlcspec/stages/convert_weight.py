"""The convert_weight stage: a published checkpoint in, weights.safetensors out."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track
from threadpoolctl import threadpool_limits

from mlcspec.artifact.config import CONFIG_NAME, ChatConfig
from mlcspec.artifact.layout import NATIVE, Quantization, find_quantization, stored_width
from mlcspec.artifact.quant_config import QuantConfig
from mlcspec.artifact.weights import TOWER_NAME, WEIGHTS_NAME, Header
from mlcspec.errors import MlcspecError
from mlcspec.host.cpu import default_threads
from mlcspec.host.files import replacing, reserve, short_digest, source_digest
from mlcspec.loaders import describe, describe_vision, load, load_tower, mlc_quantization
from mlcspec.loaders.checkpoint import Checkpoint
from mlcspec.loaders.files.source import Source
from mlcspec.loaders.lora.adapted import Adapted, find_model
from mlcspec.log import logger, report_progress
from mlcspec.spec.model import ModelSpec
from mlcspec.stages.calibration.calibrate import calibrate
from mlcspec.stages.calibration.texts import AUTO, Calibration
from mlcspec.stages.calibration.unfinished import FOLDER_NAME, discard, resumable
from mlcspec.stages.compile import compiler_key
from mlcspec.stages.output import check_output
from mlcspec.stages.quantization.encode import encoding_jobs
from mlcspec.stages.quantization.native import quant_config_of, rounding_notes
from mlcspec.stages.quantization.quantize import Rounder
from mlcspec.stages.tower import tower_of, tower_quant_config

Piece = tuple[int, Callable[[], NDArray[Any]]]  # a place in the file, and what makes its words
Step = TypeVar("Step")

_MOST_THREADS = 12  # each may hold some hundreds of megabytes


def convert_weight(
    source: Source | str | Path,
    quantization: QuantConfig | str,
    output: Path,
    model_type: str = "auto",
    calibration: Calibration = AUTO,
) -> ModelSpec:
    default = QuantConfig.find(quantization).default
    calibration.check(default)
    source, output = find_model(source), Path(output).expanduser()
    check_output(output, source)
    checkpoint = load(source, model_type)
    quant_config = quant_config_of(checkpoint, quantization)
    quant_config.check(checkpoint.spec)
    for note in (*checkpoint.notes, *rounding_notes(checkpoint, quant_config)):
        logger.info(note)
    given = None if isinstance(source, Adapted) else mlc_quantization(source)
    if given and default != NATIVE and find_quantization(given).bits < default.bits:
        logger.warning(
            f"{source.name} is already {given}; {quant_config} adds size, not precision."
        )
    if given and calibration.text and find_quantization(given).bits == 4 and not default.rotated:
        raise MlcspecError(
            f"{source.name} is already {given}, and its codes are kept as they are. Leave "
            "--calibration out, or start from the float weights."
        )
    texts = calibration.texts(source, checkpoint.spec, default)

    header = Header(
        checkpoint.spec,
        quant_config,
        source.name,
        checkpoint.base_model,
        _sample_embedding(checkpoint),
    )
    if texts:
        code, threads = (source_digest("stages"), compiler_key()), _threads()
        key = short_digest((source.fingerprint(), header.encode(), texts, code))
        with resumable(output, key) as work, _workers(threads) as pool:
            writer = _WeightsWriter(work.path, header, checkpoint, pool, written=work.checksums)
            for rounders in calibrate(checkpoint, quant_config, texts, work, pool, threads):
                writer.write(rounders)
            writer.finish()
    else:
        discard(output / FOLDER_NAME)
        _write_plainly(output / WEIGHTS_NAME, header, checkpoint)
    write_tower(tower_of(source, checkpoint.spec), source, default, output)
    return checkpoint.spec


def write_tower(
    tower: Checkpoint | None, source: Source, of_model: Quantization, output: Path
) -> None:
    if not tower:
        return (output / TOWER_NAME).unlink(missing_ok=True)  # it would be another model's
    for note in tower.notes:
        logger.info(note)
    header = Header(tower.spec, tower_quant_config(tower.spec, of_model), source.name, None, None)
    _write_plainly(output / TOWER_NAME, header, tower)


def add_tower(source: Source | str | Path, folder: Path) -> None:
    """To a converted folder. Its weights stay as they are, and so does the rest of its config."""
    source, folder = find_model(source), Path(folder).expanduser()
    config = ChatConfig.open(folder)
    tower, vision = load_tower(source), describe_vision(source)
    if not (tower and vision):
        raise MlcspecError(
            f"{source.name} has no vision tower that is supported. Give the model that {folder} "
            "was converted from. A GGUF model needs its mmproj file beside it."
        )
    if len({(s.family, s.hidden_size) for s in (describe(source).spec, config.spec)}) > 1:
        raise MlcspecError(f"{folder} is not of {source.name}. Give the model that it is of.")
    write_tower(tower, source, config.quant_config.default, folder)
    fields = json.loads((folder / CONFIG_NAME).read_bytes()) | {"vision": asdict(vision)}
    with replacing(folder / CONFIG_NAME) as temporary:
        temporary.write_text(json.dumps(fields, indent=2) + "\n")


def _write_plainly(path: Path, header: Header, checkpoint: Checkpoint) -> None:
    with replacing(path) as temporary, _workers(_threads()) as pool:
        _WeightsWriter(temporary, header, checkpoint, pool).finish()


def _threads() -> int:
    return min(default_threads(), _MOST_THREADS)


@contextmanager
def _workers(threads: int) -> Iterator[Executor]:
    """BLAS keeps to the thread that calls it, so no sum depends on the number of cores."""
    pool = ThreadPoolExecutor(threads)
    try:
        with threadpool_limits(1):
            yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _tracked(steps: Iterable[Step], count: int, label: str) -> Iterable[Step]:
    console = Console(stderr=True)
    drawn = track(
        steps, label, count, console=console, transient=True, disable=not console.is_terminal
    )
    for done, step in enumerate(drawn, 1):
        report_progress("converting", done, count)
        yield step


class _WeightsWriter:
    def __init__(
        self,
        path: Path,
        header: Header,
        checkpoint: Checkpoint,
        pool: Executor,
        written: Collection[str] = (),
    ) -> None:
        """The file already has the tensors that are `written`."""
        self._path, self._header, self._checkpoint, self._pool = path, header, checkpoint, pool
        self._unwritten = {n: t for n, t in checkpoint.spec.tensors().items() if n not in written}
        start, self._offsets, size = header.encode()
        with path.open("r+b" if written else "wb") as file:
            reserve(file, size)
            file.write(start)

    def write(self, rounders: dict[str, Rounder], label: str = "") -> None:
        """With a `label`, it shows its progress."""
        jobs = [job for name, rounder in rounders.items() for job in self._jobs(name, rounder)]
        done = self._pool.map(self._run, jobs)
        list(_tracked(done, len(jobs), label) if label else done)

    def finish(self) -> None:
        """Rounds the rest plainly."""
        quant_config = self._header.quant_config
        rounders = {
            name: Rounder.plain(quant_config.of(name), stored_width(tensor))
            for name, tensor in self._unwritten.items()
        }
        self.write(rounders, f"Converting to {quant_config.default.name}")
        self._header.seal(self._path)

    def _jobs(self, name: str, rounder: Rounder) -> Iterator[Piece]:
        tensor, spec = self._checkpoint.tensors[name], self._unwritten.pop(name)
        label = f"In {self._header.source_name}, {tensor.label or name}"
        jobs = encoding_jobs(name, tensor, spec, self._header.quant_config, rounder, label)
        return ((self._offsets[stored] + offset, encode) for stored, offset, encode in jobs)

    def _run(self, job: Piece) -> None:
        offset, encode = job
        with self._path.open("r+b") as file:
            file.seek(offset)
            file.write(np.ascontiguousarray(encode()).data)


def _sample_embedding(checkpoint: Checkpoint) -> list[float] | None:
    """The same places whatever the vocabulary was padded to; in a real one, common words."""
    table = checkpoint.embedding
    if not isinstance(table, np.ndarray) or table.ndim != 2 or not table.size:
        return None
    rows = np.array([278, 450, 1001, 2002]) % (4096 if len(table) >= 4096 else min(len(table), 256))
    sample: list[float] = table[rows, :8].astype(np.float32).ravel().tolist()
    return sample
