"""An image that is known to decode."""

import io
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TYPE_CHECKING, Self

from mlcspec.vision.decoding import as_shown, opened, pixel_count

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Picture:
    """It keeps its file, as its pixels may be thousands of times larger, and requests may wait."""

    digest: str  # of the file
    size: tuple[int, int]  # width and height, once it is upright
    data: bytes = field(repr=False, compare=False)

    @classmethod
    def read(cls, data: bytes) -> Self:
        return cls(sha256(data).hexdigest(), as_shown(opened(data)).size, data)

    @classmethod
    def of(cls, image: "Image") -> Self:
        pixel_count(image)
        shown, file = as_shown(image), io.BytesIO()
        shown.save(file, "PNG", compress_level=0, icc_profile=None)
        return cls(sha256(file.getbuffer()).hexdigest(), shown.size, file.getvalue())

    @property
    def image(self) -> "Image":
        """Upright, in RGB, and laid on white. It is decoded each time."""
        return as_shown(opened(self.data))
