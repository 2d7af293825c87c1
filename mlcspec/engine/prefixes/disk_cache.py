"""Saves the slots of long texts as they are filled, and fills slots from what was saved.

A block of tokens is named by a hash of all that decides its bits: the model, and the text up to its
end. The hash covers the namespace and any pictures too. Both ways work between two passes, a little
at a time, so others' decoding goes on.
"""

import hashlib
import time
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from mlcspec.engine.prefixes.folder import BlockFolder
from mlcspec.engine.request import Request
from mlcspec.engine.slots import Slots
from mlcspec.log import logger
from mlcspec.runtime.fingerprint import fingerprint
from mlcspec.runtime.model import Model
from mlcspec.runtime.rows import Namespace
from mlcspec.runtime.slot_states import SlotStates
from mlcspec.stages.prepare import Artifact

FORMAT_VERSION = 1
BLOCK = 64  # tokens in a file. Fewer than this are read again after a restart
SHORTEST = 128  # tokens in a text that is worth keeping
SECONDS_A_ROUND = 0.1  # for each way; or for saving, a quarter of the round if that is more
_STAMP_STEP_NS = 1_000_000  # a block counts as older than the one before it, so ends go first


@dataclass
class _Text:
    namespace: Namespace
    names: list[str] = field(default_factory=list)  # by block
    saved: int = 0  # blocks
    stamp_ns: int = field(default_factory=time.time_ns)


class DiskPrefixCache:
    def __init__(self, folder: BlockFolder, target: Artifact, model: Model, slots: Slots) -> None:
        self._folder, self._states, self._slots = folder, SlotStates(model), slots
        layout = FORMAT_VERSION, BLOCK, model.caches.taps
        code = target.library, model.library.fast_paths
        self._model_name = fingerprint(model.device, *code, target.weights.tensors, layout)
        self._tower = target.tower
        self._block_bytes = 4 * BLOCK * self._states.words
        self._most_blocks = folder.room_for(self._block_bytes)
        self._texts: WeakKeyDictionary[Request, _Text] = WeakKeyDictionary()
        logger.info(f"{folder.path} keeps up to {BLOCK * self._most_blocks:,} tokens of prefixes.")

    def restore(self, running: Iterable[Request]) -> list[Request]:
        """Returns the requests with more to restore, which should compute nothing meanwhile."""
        deadline = time.perf_counter() + SECONDS_A_ROUND
        unfinished = []
        for request in running:
            while name := self._saved_next(request):
                if time.perf_counter() > deadline:
                    unfinished.append(request)
                    break
                if not self._restore_block(request, name):
                    break
        return unfinished

    def save(self, requests: Iterable[Request], round_seconds: float) -> None:
        deadline = time.perf_counter() + max(SECONDS_A_ROUND, round_seconds / 4)
        for request in requests:
            if request.computed < SHORTEST:
                continue
            text = self._text_of(request)
            while text.saved < min(request.computed // BLOCK, self._most_blocks):
                if time.perf_counter() > deadline:
                    return
                is_saved = self._save_block(request, text)
                text.saved = text.saved + 1 if is_saved else self._most_blocks

    def _saved_next(self, request: Request) -> str | None:
        block = request.computed // BLOCK
        if request.computed >= request.first_scored or (block + 1) * BLOCK > len(request.tokens):
            return None
        name = self._name(request, block)
        return name if self._folder.holds(name) else None

    def _restore_block(self, request: Request, name: str) -> bool:
        if (data := self._folder.read(name, self._block_bytes)) is None:
            return False
        start, first = request.computed, request.computed // BLOCK * BLOCK
        stop = min(first + BLOCK, request.first_scored)
        states = np.frombuffer(data, np.int32).reshape(BLOCK, -1)
        self._states.write(request.slots[start:stop], states[start - first : stop - first])
        request.computed = stop
        self._slots.publish(request, start)
        if not request.was_preempted:
            request.usage.cached_tokens += stop - start
        return True

    def _save_block(self, request: Request, text: _Text) -> bool:
        name, first = self._name(request, text.saved), text.saved * BLOCK
        stamp_ns = text.stamp_ns - text.saved * _STAMP_STEP_NS
        if self._folder.renew(name, stamp_ns):
            return True
        states = self._states.read(request.slots[first : first + BLOCK])
        return self._folder.write(name, states.data.cast("B"), stamp_ns)

    def _text_of(self, request: Request) -> _Text:
        if request not in self._texts or self._texts[request].namespace != request.namespace:
            self._texts[request] = _Text(request.namespace)
        return self._texts[request]

    def _name(self, request: Request, block: int) -> str:
        names = self._text_of(request).names
        for first in range(len(names) * BLOCK, (block + 1) * BLOCK, BLOCK):
            before = names[-1] if names else ascii((self._model_name, *request.namespace))
            spans = (s for s in request.images if s.start < first + BLOCK and first < s.stop)
            if (digests := [span.picture.digest for span in spans]) and self._tower:
                before += ascii((self._tower.fingerprint, digests))
            tokens = array("i", request.tokens[first : first + BLOCK])
            names.append(hashlib.sha256(before.encode() + tokens.tobytes()).hexdigest()[:32])
        return names[block]
