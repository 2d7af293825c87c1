"""The views that a tower is given of a picture, sized to the pixel as transformers sizes them."""

import math
from typing import TYPE_CHECKING

from mlcspec.errors import RequestError
from mlcspec.spec.vision import Vision

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]  # width and height, as in Pillow

_MOST_OBLONG = 200  # Qwen's
_LONGEST_SIDE = 4096  # Idefics3's


def view_sizes(vision: Vision, size: Size) -> list[Size]:
    match vision.resizing:
        case "bounded":
            return [_bounded(vision, size)]
        case "filled":
            return [_filled(vision, size)]
    return [(vision.side, vision.side)] * (math.prod(tile_grid(vision, size)) + 1)


def tile_grid(vision: Vision, size: Size) -> Size:
    """Tiles across and down, besides the one of the whole picture."""
    if vision.resizing != "tiles":
        return 0, 0
    across, down = (side // vision.side for side in _first_sizes(vision, size)[-1])
    return (across, down) if across * down > 1 else (0, 0)


def views(vision: Vision, image: "Image") -> list["Image"]:
    whole, (across, down) = view_sizes(vision, image.size)[-1], tile_grid(vision, image.size)
    for size in _first_sizes(vision, image.size):
        image = image.resize(size, vision.resample)
    side = vision.side
    corners = ((x * side, y * side) for y in range(down) for x in range(across))
    tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners]
    return [*tiles, image.resize(whole, vision.resample)]


def _bounded(vision: Vision, size: Size) -> Size:
    if max(size) > _MOST_OBLONG * min(size):
        raise RequestError(
            f"An image is {size[0]} by {size[1]} pixels, but this model takes none that is over "
            f"{_MOST_OBLONG} times as long as it is wide. Crop it, or add a margin.",
            "messages",
        )
    cell, area = vision.cell, math.prod(size)
    cells = [round(side / cell) for side in size]
    if math.prod(cells) * cell**2 > vision.most_pixels:
        shrinking = math.sqrt(area / vision.most_pixels)
        cells = [math.floor(side / shrinking / cell) for side in size]
    elif math.prod(cells) * cell**2 < vision.least_pixels:
        growth = math.sqrt(vision.least_pixels / area)
        cells = [math.ceil(side * growth / cell) for side in size]
    return cell * max(cells[0], 1), cell * max(cells[1], 1)


def _filled(vision: Vision, size: Size) -> Size:
    cell, growth = vision.cell, math.sqrt(vision.most_pixels / math.prod(size))
    cells = [math.floor(growth * side / cell) for side in size]
    if 0 in cells:  # a strip
        length = min(max(size) // min(size), vision.most_pixels // cell**2)
        cells = [length if count else 1 for count in cells]
    return cell * cells[0], cell * cells[1]


def _first_sizes(vision: Vision, size: Size) -> list[Size]:
    """It is resized to any longest side, and then to any whole tiles."""
    if not vision.longest_side:
        return []
    scaled = _with_longer_side(size, vision.longest_side, step=2)
    if max(scaled) > _LONGEST_SIDE:
        scaled = _with_longer_side(scaled, _LONGEST_SIDE, step=1)
    tile = vision.side
    tiled = _with_longer_side(scaled, math.ceil(max(scaled) / tile) * tile, step=tile)
    return [scaled, tiled] if vision.resizing == "tiles" else [scaled]


def _with_longer_side(size: Size, longer: int, step: int) -> Size:
    """The other side is rounded down to a pixel, and then up to a multiple of `step`."""
    width, height = size
    other = int(longer / (width / height) if width >= height else longer * (width / height))
    other = math.ceil(max(other, 1) / step) * step
    return (longer, other) if width >= height else (other, longer)
