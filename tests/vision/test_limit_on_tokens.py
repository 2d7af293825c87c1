"""--image-max-tokens, with the settings that the families are published with."""

import pytest

from mlcspec.spec.vision import Vision
from mlcspec.vision.resizing import view_sizes

MARKS = dict.fromkeys(("written", "placeholder", "row_token"), "<image>")
QWEN = Vision(cell=32, resizing="bounded", least_pixels=2**16, most_pixels=2**24, **MARKS)
GEMMA3 = Vision(cell=56, resizing="square", side=896, **MARKS)
GEMMA4 = Vision(cell=48, resizing="filled", most_pixels=280 * 48**2, **MARKS)
SMOLVLM = Vision(cell=64, resizing="tiles", side=512, longest_side=2048, **MARKS)
PHOTO, SCREEN = (4032, 3024), (1920, 1080)


@pytest.mark.parametrize(
    ("vision", "size", "most", "tokens"),
    [
        (QWEN, PHOTO, None, 52 * 39),
        (QWEN, SCREEN, None, 60 * 34),
        (QWEN, PHOTO, 10**6, 126 * 94),
        (QWEN, (40, 40), 16, 16),
        (GEMMA3, PHOTO, 70, 256),
        (GEMMA4, PHOTO, None, 19 * 14),
        (GEMMA4, PHOTO, 70, 9 * 7),
        (GEMMA4, PHOTO, 1120, 19 * 14),
        (SMOLVLM, PHOTO, None, 13 * 64),
        (SMOLVLM, PHOTO, 320, 5 * 64),
        (SMOLVLM, PHOTO, 319, 64),
        (SMOLVLM, PHOTO, 1, 64),
    ],
)
def test_the_tokens_of_a_picture(vision, size, most, tokens):
    views = view_sizes(vision.limited(most), size)
    assert sum(width * height for width, height in views) == tokens * vision.cell**2
