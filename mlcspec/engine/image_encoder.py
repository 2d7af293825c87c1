"""Gives requests their pictures' embeddings. The tower is loaded at the first picture.

It works between two passes, a little at a time, so others' decoding goes on.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import numpy as np

from mlcspec.artifact.library import Manifest
from mlcspec.artifact.weights import Weights
from mlcspec.engine.devices import self_check
from mlcspec.engine.request import Request
from mlcspec.errors import MlcspecError
from mlcspec.log import logger
from mlcspec.runtime.encoder import Steps
from mlcspec.runtime.library import Library
from mlcspec.runtime.pooling import Floats
from mlcspec.runtime.tower import Tower, working_bytes
from mlcspec.spec.vision import MOST_ROWS_BOTH_WAYS
from mlcspec.stages.tower import TowerFiles
from mlcspec.vision.picture import Picture
from mlcspec.vision.resizing import views

Result = TypeVar("Result")
Embeddings = list[Floats]  # of one picture, by view

SECONDS_A_ROUND = 0.03
CACHE_BYTES = 256 << 20


class ImageEncoder:
    def __init__(
        self, files: TowerFiles, target: Library, remembers: bool, reserve: Callable[[int], None]
    ) -> None:
        """`reserve` tells those that share the device how many bytes the tower takes."""
        self.files, self.vision, self._target, self._reserve = files, files.vision, target, reserve
        self.tower: Tower | None = None
        self.draft_sees = False  # if so, a request keeps its embeddings until that has run them
        self.cache_bytes = CACHE_BYTES if remembers else 0
        # By cache salt and picture. The least recently used is first.
        self._cache: OrderedDict[tuple[str, str], Embeddings] = OrderedDict()
        self._work: tuple[Request, Steps[None]] | None = None
        self._helper = ThreadPoolExecutor(1)

    def prepare(self, running: Iterable[Request]) -> list[Request]:
        """Returns the requests that still lack embeddings. One that cannot have them is failed."""
        lacking = [request for request in running if request.images and self._lacking(request)]
        if not lacking:
            self._work = None
            return []
        if not (self._work and self._work[0] in lacking):
            self._work = lacking[0], self._encode_all(lacking[0])
        (request, steps), started = self._work, time.perf_counter()
        try:
            for _ in steps:
                if time.perf_counter() > started + SECONDS_A_ROUND:
                    break
            else:
                lacking.remove(request)
                self._work = None
        except Exception as error:  # text can still be served
            logger.debug("A picture could not be encoded.", exc_info=True)
            request.fail(error)
        request.usage.prefill_s += time.perf_counter() - started
        return lacking

    def forget(self) -> None:
        self._cache.clear()

    def _lacking(self, request: Request) -> list[Picture]:
        """The prefix cache spares a picture whose rows it has."""
        done = min(request.computed, request.drafted) if self.draft_sees else request.computed
        if request.images[-1].stop <= done:
            request.embeddings.clear()
            return []
        lacking = []
        for span in request.images:
            if span.stop <= done or span.picture in request.embeddings:
                continue
            if (key := (request.namespace.salt, span.picture.digest)) in self._cache:
                self._cache.move_to_end(key)
                request.embeddings[span.picture] = self._cache[key]
            elif span.stop > request.computed:
                lacking.append(span.picture)
        return lacking

    def _encode_all(self, request: Request) -> Steps[None]:
        self.tower = tower = self.tower or (yield from self._load())
        while lacking := self._lacking(request):
            picture = lacking[0]
            request.embeddings[picture] = embeddings = yield from self._encode(tower, picture)
            self._cache[request.namespace.salt, picture.digest] = embeddings
            size = sum(view.nbytes for each in self._cache.values() for view in each)
            while size > self.cache_bytes:
                size -= sum(view.nbytes for view in self._cache.popitem(last=False)[1])

    def _encode(self, tower: Tower, picture: Picture) -> Steps[Embeddings]:
        vision, embeddings = self.vision, []
        mean, std = np.array([vision.mean, vision.std], np.float32)
        for view in (yield from self._meanwhile(lambda: views(vision, picture.image))):
            pixels = (np.asarray(view, np.float32) / 255 - mean) / std
            embeddings.append((yield from tower.encode(pixels)))
        if not all(np.isfinite(view).all() for view in embeddings):
            raise MlcspecError(
                f"The tower of {self.files.name} gave values that are not finite. Download the "
                "model again, or use a checkpoint from before its training diverged."
            )
        return embeddings

    def _load(self) -> Steps[Tower]:
        files, target, device = self.files, self._target, self._target.device
        takes_views = target.samples and target.max_rows >= MOST_ROWS_BOTH_WAYS
        if self.vision.both_ways != "none" and not takes_views:
            raise MlcspecError(
                f"{target.path} cannot run the rows of an image together, as {files.name} needs. "
                "Compile it again, or leave --model-lib out."
            )
        weights = yield from self._meanwhile(files.open)
        built_for = target.path, device.kind, device.compile_for
        with (yield from self._meanwhile(lambda: files.library(weights, *built_for))) as path:
            yield from self._find_room(weights, Manifest.read(path))
            library = Library(device, path, weights.tensors)
            result = self_check.check(library, weights.tensors)
        if result.is_wrong:
            raise MlcspecError(
                f"With the tower of {files.name}, {device.name} failed the self-check: "
                f"{result.faults()}. Use another --device, or try a newer driver."
            )
        result.restrict(library)
        return Tower(library, weights.tensors)

    def _find_room(self, weights: Weights, manifest: Manifest) -> Steps[None]:
        device = self._target.device
        size = sum(tensor.nbytes for tensor in weights.tensors.values())
        size += device.workspace_bytes(manifest)
        size += working_bytes(manifest, self.vision.most_view_pixels)
        yield from self._meanwhile(lambda: self._reserve(size))
        if size > device.free_bytes():
            yield from self._meanwhile(lambda: self._reserve(0))
            raise MlcspecError(
                f"{device.name} has no room for the tower of {self.files.name}, which takes "
                f"{size >> 20:,} MiB. Free some memory, or lower gpu_memory_utilization."
            )

    def _meanwhile(self, work: Callable[[], Result]) -> Steps[Result]:
        """On another thread, for what is long and needs no device."""
        future = self._helper.submit(work)
        while not wait([future], SECONDS_A_ROUND).done:
            yield
        return future.result()
