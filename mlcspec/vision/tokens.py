"""The tokens that stand for a picture in a prompt, and where its rows are."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlcspec.errors import RequestError
from mlcspec.spec.vision import Vision
from mlcspec.vision.picture import Picture
from mlcspec.vision.resizing import tile_grid, view_sizes

_TILE = "<row_{}_col_{}>"  # Idefics3's


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """The neighbouring tokens of a prompt that carry one view of a picture, line by line."""

    start: int
    columns: int
    lines: int
    picture: Picture
    view: int = 0
    both_ways: bool = False  # its rows see one another, so no pass may end among them

    @property
    def stop(self) -> int:
        return self.start + self.columns * self.lines

    @cached_property
    def keys(self) -> list[int]:
        """What caches know its rows by. They repeat the picture's hash, with the sign bit set."""
        words = np.frombuffer(hashlib.sha256(self.picture.digest.encode()).digest(), np.int64)
        keys: list[int] = np.resize(words | np.int64(-(2**63)), self.stop - self.start).tolist()
        return keys


@dataclass(frozen=True)
class PictureTokens:
    vision: Vision
    added: Mapping[str, int]  # the tokenizer's added tokens

    @property
    def written(self) -> str:
        """All that the authors' template writes for a picture."""
        return self.vision.written

    @property
    def placeholder(self) -> str:
        return self.vision.placeholder

    @property
    def markers(self) -> set[str]:
        """The tokens that `written` and `text_of` can hold."""
        vision, text = self.vision, self.vision.written + self.vision.row_token
        text += vision.before + vision.after
        if vision.resizing == "tiles":
            places = range(1, 2 + vision.longest_side // vision.side)
            text += "".join(_TILE.format(y, x) for y in places for x in places)
        return {token for token in self.added if token in text and not token.isspace()}

    def count(self, picture: Picture) -> int:
        """Of its rows."""
        return sum(columns * lines for columns, lines in self._grids(picture))

    def text_of(self, picture: Picture) -> str:
        """What replaces its placeholder. It is text, as newlines may join their neighbours."""
        vision, (columns, lines) = self.vision, self._grids(picture)[-1]
        rows = vision.row_token * (columns * lines)
        across, down = tile_grid(vision, picture.size)
        tiles = "".join(
            vision.after + _TILE.format(y + 1, x + 1) + rows + "\n" * (x + 1 == across)
            for y in range(down)
            for x in range(across)
        )
        return tiles + "\n" * bool(tiles) + vision.before + rows + vision.after

    def spans(self, tokens: Sequence[int], pictures: Sequence[Picture]) -> tuple[ImageSpan, ...]:
        """Of a prompt that has the text of each of these pictures, in their order."""
        row_id = self.added.get(self.vision.row_token)
        places = np.flatnonzero(np.asarray(tokens) == row_id).tolist()
        if len(places) != (wanted := sum(map(self.count, pictures))):
            raise RequestError(
                f"The prompt's images take {wanted} {self.vision.row_token} tokens, but it has "
                f"{len(places)}. Use the model's own chat template and tokenizer.",
                "messages",
            )
        spans, taken, both_ways = [], 0, self.vision.both_ways != "none"
        for picture in pictures:
            for view, (columns, lines) in enumerate(self._grids(picture)):
                spans.append(ImageSpan(places[taken], columns, lines, picture, view, both_ways))
                taken += columns * lines
                assert places[taken - 1] == spans[-1].stop - 1
        return tuple(spans)

    def _grids(self, picture: Picture) -> list[tuple[int, int]]:
        cell = self.vision.cell
        return [(x // cell, y // cell) for x, y in view_sizes(self.vision, picture.size)]
