"""How a model sees: what becomes of a picture in its prompt, and how patches enter its tower."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from pydantic import ConfigDict, with_config

# Rows that see one another run in one pass, so a family that has any is compiled for this many.
MOST_ROWS_BOTH_WAYS = 384
BOTH_WAYS_FAMILIES = ("gemma3_text", "gemma4_text", "gemma4_unified_text")
SEEING_FAMILIES = (*BOTH_WAYS_FAMILIES, "qwen3_5_text", "qwen3_5_moe_text")
# Qwen allows 16,384, and a tower's attention grows with the square. This keeps 1920 by 1080 whole.
USUAL_MOST_ROWS = 2048

# Of a clipped projection, with the axis of its matrix that each is as long as.
LIMITS = {"input_min": 1, "input_max": 1, "output_min": 0, "output_max": 0}

Colour = tuple[float, float, float]


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, kw_only=True)
class Vision:
    """All that needs no weights, and so is in the config. `resizing` is one of these:

    square   to `side` by `side`, whatever its shape
    tiles    up to whole tiles of `side`, which are followed by one of it all
    bounded  to whole cells, and an area from `least_pixels` to `most_pixels`
    filled   up or down, to as many whole cells as `most_pixels` hold
    """

    cell: int  # the side, in pixels, of what becomes one row
    resizing: Literal["square", "tiles", "bounded", "filled"]
    side: int = 0
    longest_side: int = 0  # if it is not 0, the picture is first scaled to this
    least_pixels: int = 0
    most_pixels: int = 0
    resample: Literal[0, 1, 2, 3, 4, 5] = 3  # Pillow's number for the filter
    mean: Colour = (0.5, 0.5, 0.5)
    std: Colour = (0.5, 0.5, 0.5)

    written: str  # by the chat template, for a picture
    placeholder: str  # the token in that which gives way to the picture's
    row_token: str  # stands in the prompt for each row
    before: str = ""  # these two are around the rows
    after: str = ""
    pad_id: int = 0  # what a row looks up in the layers' own embeddings
    mrope_section: tuple[int, int, int] | None = None  # frequencies for time, height and width
    both_ways: Literal["none", "sliding", "all"] = "none"  # the layers where rows see one another

    def __post_init__(self) -> None:
        assert self.cell > 0 and min(self.std) > 0 and self.placeholder in self.written
        if self.resizing in ("square", "tiles"):
            assert self.side > 0 and self.side % self.cell == 0
            assert self.longest_side >= (self.resizing == "tiles")
        else:
            assert 0 <= self.least_pixels <= self.most_pixels >= self.cell**2

    @property
    def most_view_pixels(self) -> int:
        return self.most_pixels or self.side**2

    def limited(self, tokens: int | None) -> Self:
        """So that a picture takes about so many rows at most, or else as few as it can."""
        if self.resizing == "bounded":
            tokens = tokens or USUAL_MOST_ROWS
        if not tokens or self.resizing == "square":
            return self
        if self.resizing == "tiles":
            across = math.isqrt(max(tokens // (self.side // self.cell) ** 2 - 1, 1))
            return replace(self, longest_side=min(self.longest_side, across * self.side))
        most = min(self.most_pixels, tokens * self.cell**2)
        return replace(self, least_pixels=min(self.least_pixels, most), most_pixels=most)


@dataclass(frozen=True)
class Patches:
    """What makes an encoder a tower. Its rows are square patches, each as [y, x, channel].

    The states of each `merge` by `merge` of them become one input of its head. They are either
    joined, or averaged, shifted, scaled and brought to a root mean square of 1.
    """

    size: int
    merge: int
    merging: Literal["join", "average"]
    # The learned positions are a grid with this side, which is stretched over the patches.
    positions: int
    by_axis: bool = False  # they are instead a table for x and then one for y, which are added
    final_norm: bool = True
    clipped: bool = False  # each projection has limits on its inputs and its outputs
    normed: bool = False  # a patch has a norm before its matrix, and one after it

    @property
    def width(self) -> int:
        return 3 * self.size**2

    @property
    def position_count(self) -> int:
        return 2 * self.positions if self.by_axis else self.positions**2
