"""An image that is known to decode."""

import io
import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TYPE_CHECKING, Self

from mlcspec.vision.decoding import as_shown, opened, pixel_count

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_REMEMBERED = 4096
# Of the files that have decoded, by sender and digest. The least recently used is first.
_sizes: OrderedDict[tuple[Hashable, str], tuple[int, int]] = OrderedDict()
_sizes_lock = threading.Lock()
_decoding = threading.Semaphore(2)  # each may take a gigabyte for a moment


@dataclass(frozen=True)
class Picture:
    """It keeps its file, as its pixels may be thousands of times larger, and requests may wait."""

    digest: str  # of the file
    size: tuple[int, int]  # width and height, once it is upright
    data: bytes = field(repr=False, compare=False)

    @classmethod
    def read(cls, data: bytes, sender: Hashable = None) -> Self:
        """Every turn sends a history's files again, so each is decoded only once for a sender.

        Senders share nothing, as a quick answer would show what another has sent.
        """
        key = sender, (digest := sha256(data).hexdigest())
        if not (size := _sizes.get(key)):
            with _decoding:
                size = as_shown(opened(data)).size
        with _sizes_lock:
            _sizes[key] = size
            _sizes.move_to_end(key)
            if len(_sizes) > _MOST_REMEMBERED:
                _sizes.popitem(last=False)
        return cls(digest, size, data)

    @classmethod
    def of(cls, image: "Image") -> Self:
        pixel_count(image)
        with _decoding:
            shown, file = as_shown(image), io.BytesIO()
            shown.save(file, "PNG", compress_level=0, icc_profile=None)
        return cls(sha256(file.getbuffer()).hexdigest(), shown.size, file.getvalue())

    @property
    def image(self) -> "Image":
        """Upright, in RGB, and laid on white. It is decoded each time."""
        return as_shown(opened(self.data))
