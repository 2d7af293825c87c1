"""A file as users really save it gives the pixels that a viewer shows."""

import pickle
import struct
import zlib

import numpy as np
import pytest
from image_files import claiming, plain, saved
from PIL import Image

from mlcspec.errors import ImageError
from mlcspec.vision.picture import Picture

KINDS = ["PNG", "JPEG", "WEBP", "GIF"]
# Four unlike quarters, so that any turn or flip shows.
QUARTERS = np.uint8([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]])
UPRIGHT = QUARTERS.repeat(16, 0).repeat(32, 1)
IMAGE = Image.fromarray(UPRIGHT)
OTHER = Image.new("RGB", IMAGE.size, "black")


def assert_shows(data, expected=QUARTERS):
    picture = pickle.loads(pickle.dumps(Picture.read(data)))
    image = picture.image
    assert (picture.size, image.size, image.mode) == (IMAGE.size, IMAGE.size, "RGB")
    np.testing.assert_allclose(np.int16(image)[8::16, 16::32], expected, atol=6)


def sixteen_bit_colour():
    """Pillow writes none."""
    rows = b"".join(b"\0" + row.tobytes() for row in (np.uint16(UPRIGHT) * 255).astype(">u2"))
    header = struct.pack(">IIBBBBB", *IMAGE.size, 16, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = ((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


FILES = {
    **{kind: lambda kind=kind: saved(IMAGE, kind) for kind in KINDS},
    **{
        f"animated {kind}": lambda k=kind: saved(IMAGE, k, save_all=True, append_images=[OTHER])
        for kind in ("PNG", "WEBP", "GIF", "MPO")  # the last is a phone's JPEG with a depth map
    },
    "progressive": lambda: saved(IMAGE, "JPEG", progressive=True),
    "CMYK": lambda: saved(IMAGE.convert("CMYK"), "JPEG"),
    "palette": lambda: saved(IMAGE.quantize(4), bits=2),
    "16-bit": sixteen_bit_colour,
    "with a video after it": lambda: saved(IMAGE, "JPEG") + b"\xff\xda" * 5000,
    "spoilt EXIF": lambda: saved(IMAGE, "PNG", exif=b"Exif\0\0nonsense"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_as_a_clean_one(name):
    assert_shows(FILES[name]())


@pytest.mark.parametrize("mode", ["L", "I;16"])
def test_grey_keeps_its_levels(mode):
    levels = np.array([[0, 64], [128, 255]])
    stored = np.uint8(levels) if mode == "L" else np.uint16(levels * 257)
    grey = Image.fromarray(stored.repeat(16, 0).repeat(32, 1))
    assert_shows(saved(grey), np.dstack([levels] * 3))
    levels[0, 1] = 255
    assert_shows(saved(grey, transparency=int(stored[0, 1])), np.dstack([levels] * 3))


STORED = {  # what a camera stores for each orientation, by EXIF's definitions
    2: np.fliplr(UPRIGHT),
    3: np.rot90(UPRIGHT, 2),
    4: np.flipud(UPRIGHT),
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: np.rot90(UPRIGHT, 2).swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


@pytest.mark.parametrize("orientation", STORED)
def test_a_photo_is_turned_upright(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for kind in ("JPEG", "PNG", "WEBP"):
        assert_shows(saved(Image.fromarray(STORED[orientation]), kind, exif=exif))


def test_transparency_is_laid_on_white():
    hidden = UPRIGHT.copy()
    hidden[16:, 32:] = 0  # black under the transparent quarter, as editors leave it
    alpha = np.uint8(hidden.any(axis=2)) * 255
    image = Image.fromarray(np.dstack([hidden, alpha]))
    for kind in ("PNG", "WEBP", "GIF"):
        assert_shows(saved(image, kind))
    assert_shows(saved(image.quantize(4)))
    assert_shows(saved(Image.fromarray(hidden), transparency=(0, 0, 0)))
    assert_shows(Picture.of(image).data)
    assert_shows(saved(Image.new("LA", IMAGE.size, (0, 128))), 127)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_file_is_damaged(kind):
    noise = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    data = saved(Image.fromarray(noise), kind)
    for length in (0, 5, 14, 30, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(ImageError, match=r"^is damaged"):
            Picture.read(data[:length])


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "EPS"])
def test_no_other_decoder_is_reached(kind):
    with pytest.raises(ImageError, match="not a PNG, JPEG, WebP or GIF"):
        Picture.read(saved(IMAGE, kind))


def test_limits_refuse_before_decoding():
    gif = plain("red", kind="GIF")
    for data in (claiming(9000, 9000), claiming(10**6, 10**6), gif[:6] + b"\xff" * 4 + gif[10:]):
        with pytest.raises(ImageError, match="over 80 million pixels"):
            Picture.read(data)
    for data in (claiming(80_000_000, 1), claiming(1, 65_536)):
        with pytest.raises(ImageError, match="a side of over 65,535"):
            Picture.read(data)
    jpeg = saved(IMAGE, "JPEG", progressive=True)
    scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    with pytest.raises(ImageError, match="over 1000 scans"):
        Picture.read(jpeg[:-2] + scan * 1000 + jpeg[-2:])
