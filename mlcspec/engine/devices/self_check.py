"""Check, on the user's own model, device and driver, which fast paths give the right bits.

A set of kernels must give a row the same bits in any batch and however they are launched, and on a
GPU come near the CPU's result. Two sets need not agree to the bit, so an engine keeps to one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from mlcspec.artifact.library import GRAPHS
from mlcspec.engine.devices.check_cache import CheckCache
from mlcspec.engine.devices.probes import DecoderProbe, EncoderProbe, Probe
from mlcspec.engine.devices.reference import Reference
from mlcspec.errors import MlcspecError
from mlcspec.log import logger
from mlcspec.runtime.device import MOST_REPLAYED_ROWS
from mlcspec.runtime.fingerprint import kernel_set
from mlcspec.runtime.library import Library

Paths = tuple[str, ...]

# One for each range of counts that has kernels of its own. None fills its last tile.
GPU_ROW_COUNTS = (1, 2, 3, 7, 13, 29, 45, 131)
CPU_ROW_COUNTS = (1, 2, 3, 4, 5, 6, 23)  # with VNNI, each up to 6 has code of its own
# Long enough that each part of a GPU's attention takes several blocks.
GPU_CONTEXT, CPU_CONTEXT = 2688, 640
_REPEATS = 2  # a pass that has run once is next captured in a graph, then replayed


@dataclass(frozen=True)
class CheckResult:
    faulty_paths: Paths = ()
    batches_differ: bool = False  # with every set of kernels
    is_wrong: bool = False  # with every set, even on one row
    met_the_cpu: bool = False  # it was compared with the CPU's result
    was_lost: bool = False  # on a fast path, before the plain kernels were checked

    def faults(self) -> str:
        """Empty if there are none."""
        if self.is_wrong:
            return "its results are far from the CPU's"
        found = [f"it is not exact with {path}" for path in self.faulty_paths]
        return "; ".join(["a row's bits depend on its batch"] * self.batches_differ + found)

    def restrict(self, library: Library) -> None:
        """To the ways of running it that were found exact."""
        library.fast_paths = tuple(p for p in library.fast_paths if p not in self.faulty_paths)
        if self.batches_differ:
            library.max_rows = 1


def check(
    library: Library, tensors: dict[str, NDArray[Any]], *, again: bool = False
) -> CheckResult:
    """`tensors` are its weights. The result is remembered, unless it is asked for again."""
    device, offered = library.device, library.fast_paths
    remembered = CheckCache(CheckResult, device, library.path, *offered)
    earlier = None if again else remembered.recall()
    if earlier and not earlier.was_lost:
        return earlier
    trials = _Trials(library, tensors)
    try:
        result = trials.result(() if earlier else offered)
    except _DeviceLostError as error:
        remembered.keep(CheckResult(was_lost=True))
        raise MlcspecError(
            f"{device.name} was lost while checking its fast paths: {error} "
            "Start again, and it will run without them."
        ) from error
    finally:
        library.fast_paths = offered
    result = replace(result, faulty_paths=offered) if earlier else result
    if trials.has_finite_weights:  # broken weights say nothing of the library, which others may use
        remembered.keep(result)
    return result


class _DeviceLostError(Exception):
    pass


class _Trials:
    def __init__(self, library: Library, tensors: dict[str, NDArray[Any]]) -> None:
        self._library, self._is_gpu = library, library.device.kind != "cpu"
        wanted = GPU_ROW_COUNTS if self._is_gpu else CPU_ROW_COUNTS
        self._counts = sorted({min(count, library.max_rows) for count in wanted})
        context = GPU_CONTEXT if self._is_gpu else CPU_CONTEXT
        decoder = partial(
            DecoderProbe, most_rows=max(wanted), longest=context, cuts=library.samples
        )
        probe_for = EncoderProbe if library.spec.encoder else decoder
        self._probe: Probe = probe_for(library)
        self._reference = Reference.of(library.path, tensors, probe_for)
        self.has_finite_weights = not self._reference or self._reference.outputs.finite

    def result(self, offered: Paths) -> CheckResult:
        met_the_cpu = bool(self._reference) and self.has_finite_weights
        for counts in (self._counts, [1]):
            if (sound := self._sound_paths(offered, counts)) is not None:
                faulty = tuple(path for path in offered if path not in sound)
                return CheckResult(faulty, counts != self._counts, met_the_cpu=met_the_cpu)
        return CheckResult(is_wrong=True, met_the_cpu=met_the_cpu)

    def _sound_paths(self, offered: Paths, counts: Sequence[int]) -> Paths | None:
        """None if the device fails with any of them, and with none."""
        if offered and self._survives(offered, counts):
            return offered
        sound: Paths | None = () if self._passes((), counts) else None
        for path in offered:  # each beside those before it, since two may fail only together
            if (paths := (*(sound or ()), path)) != offered and self._survives(paths, counts):
                sound = paths
        return sound

    def _survives(self, paths: Paths, counts: Sequence[int]) -> bool:
        """As `_passes`, for paths that may raise."""
        try:
            return self._passes(paths, counts)
        except (MlcspecError, RuntimeError) as error:
            logger.warning(
                f"With {' and '.join(paths)}, {self._library.device.name} fails: {error}"
            )
        try:
            self._library.fast_paths = ()
            self._probe.outputs(1, 1)
        except (MlcspecError, RuntimeError) as error:
            raise _DeviceLostError(error) from error
        return False

    def _passes(self, paths: Paths, counts: Sequence[int]) -> bool:
        if fault := self._fault(paths, counts):
            way = " and ".join(paths) or "the plain kernels"
            logger.info(f"On {self._library.device.name} with {way}, {fault}.")
        return not fault

    def _fault(self, paths: Paths, counts: Sequence[int]) -> str | None:
        library, probe = self._library, self._probe
        library.fast_paths = kernel_set(paths)
        outputs = probe.outputs(1, max(counts))
        if not self._reference:
            self.has_finite_weights &= outputs.finite
        elif objection := self._reference.objection(outputs):
            return objection
        library.fast_paths = paths
        replayed = [count for count in counts if GRAPHS in paths and count <= MOST_REPLAYED_ROWS]
        for count in sorted([*counts, *replayed * _REPEATS]):
            if not probe.batch_agrees(count):
                return f"a batch of {count} has other bits than its rows alone"
        if self._is_gpu and not probe.prompt_agrees(counts):
            return "a prompt has other bits in pieces"
        return None
