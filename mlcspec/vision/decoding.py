"""An image file's bytes as the pixels that a viewer shows: upright, in RGB, and laid on white.

Errors go on from a subject, such as "The image", which the caller knows.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import TYPE_CHECKING

from mlcspec.errors import ImageError

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_BYTES = 20 * 2**20
MOST_PIXELS = 80_000_000
_LONGEST_SIDE = 65_535  # as in JPEG and GIF. Resizing takes some 50 bytes for each pixel of a side
_MOST_SCANS = 1000  # each takes a pass over a JPEG's pixels, and encoders write about ten

# The bytes decide, and not a name or a media type. No other of Pillow's decoders is ever reached.
_FORMATS = {
    "Png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "Jpeg": re.compile(rb"\xff\xd8\xff"),
    "WebP": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "Gif": re.compile(rb"GIF8[79]a"),
}
_ORIENTATION = 0x0112
_TURNS = {  # by EXIF's orientation
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def check_bytes(count: int) -> None:
    if count > MOST_BYTES:
        raise ImageError(f"is over {MOST_BYTES >> 20} MiB. Scale it down, or save it as JPEG.")


def pixel_count(image: "Image") -> int:
    if image.width * image.height > MOST_PIXELS:
        raise _too_large()
    if max(image.size) > _LONGEST_SIDE:
        raise ImageError(f"has a side of over {_LONGEST_SIDE:,} pixels. Crop it, or scale it down.")
    if not (image.width and image.height):
        raise ImageError("has no pixels.")
    return image.width * image.height


def opened(data: bytes) -> "Image":
    """Only its header has been read, and that is within the limits."""
    name = next((name for name, start in _FORMATS.items() if start.match(data)), None)
    if name is None:
        raise ImageError("is damaged, or is not a PNG, JPEG, WebP or GIF file. Save it as one.")
    if name == "Jpeg" and _scans(data) > _MOST_SCANS:
        raise ImageError(f"is a JPEG of over {_MOST_SCANS} scans. Save it again.")
    reader = getattr(import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")
    with _blaming_the_file():
        image: Image = reader(io.BytesIO(data))
    pixel_count(image)
    return image


def as_shown(image: "Image") -> "Image":
    """Of an animation, the frame that it is at: the first, if it was just opened."""
    from PIL.Image import Transpose

    with _blaming_the_file():
        image.load()
        flat = _on_white(_in_eight_bits(image))
    turn = None
    with suppress(Exception):  # viewers show a photo whose EXIF is spoilt as it is stored
        turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    return flat.transpose(Transpose[turn]) if turn else flat


def _scans(jpeg: bytes) -> int:
    """By their headers, of one to four colours. A phone may append a video, full of any bytes."""
    return sum(jpeg.count(bytes([0xFF, 0xDA, 0, 6 + 2 * n, n])) for n in range(1, 5))


def _in_eight_bits(image: "Image") -> "Image":
    """Pillow scales 16-bit colour as it decodes, but would clip 16-bit grey to white."""
    import numpy as np
    from PIL.Image import fromarray

    if not image.mode.startswith("I;16"):
        return image
    levels = np.asarray(image)
    grey = (levels >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return fromarray(grey)


def _on_white(image: "Image") -> "Image":
    from PIL.Image import alpha_composite, new

    if image.has_transparency_data:
        image = alpha_composite(new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    from PIL.Image import DecompressionBombError

    try:
        yield
    except MemoryError:
        raise
    except DecompressionBombError:
        raise _too_large() from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ImageError(f"is damaged ({error!s:.100}). Save it again.") from None


def _too_large() -> ImageError:
    return ImageError(f"has over {MOST_PIXELS // 10**6} million pixels. Scale it down.")
