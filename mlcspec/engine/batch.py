"""Requests and tree nodes as the rows of one batch."""

from bisect import bisect_right

from mlcspec.engine.request import Request
from mlcspec.engine.speculation.tree import Node
from mlcspec.runtime.image_rows import ImageRows
from mlcspec.runtime.rows import Rows
from mlcspec.spec.vision import Vision
from mlcspec.vision.tokens import ImageSpan


class Batch(Rows):
    def __init__(self, skipped: int = 0, earlier: Rows | None = None) -> None:
        """`skipped`: how many of each request's first tokens this model has no row for."""
        super().__init__(earlier)
        self._skipped = skipped

    def add_token(self, request: Request, position: int) -> int:
        count = position + 1 - self._skipped
        return self.add(request.tokens[position], self._place(request), count)

    def add_node(self, node: Node) -> int:
        count = len(node.request.tokens) - self._skipped
        return self.add(node.token, self._place(node.request), count, node.branch())

    def add_read_only(self, node: Node) -> int:
        """A row at the root's position, which sees the tokens before it and writes no KV."""
        root = len(node.request.tokens) - 1
        return self.add(node.token, self._place(node.request), root, position=root)

    def _place(self, request: Request) -> int:
        return self.place_of(request) + self._skipped


class SeeingBatch(Batch):
    """Of a target that has a tower, or of its MTP layer.

    There, a row has its own token's embedding, but stands where the token before it does.
    """

    def __init__(self, vision: Vision, skipped: int = 0, earlier: Rows | None = None) -> None:
        super().__init__(skipped, earlier)
        self._vision = vision

    def add_token(self, request: Request, position: int) -> int:
        row = super().add_token(request, position)
        if request.images:
            self._embed(row, request, position)
            self._turn(row, request, position - self._skipped)
        return row

    def add_node(self, node: Node) -> int:
        row = super().add_node(node)
        if node.request.images:
            self._turn(row, node.request, len(node.request.tokens))
        return row

    def _embed(self, row: int, request: Request, position: int) -> None:
        span = _span_at(request, position)
        # A draft may come to a picture that only the prefix cache remembers. Its tokens will do.
        if not span or (self._skipped and span.picture not in request.embeddings):
            return
        images, index = self._image_rows(), position - span.start
        images.keys[row], self.tokens[row] = span.keys[index], self._vision.pad_id
        images.embeddings[row] = request.embeddings[span.picture][span.view][index]
        images.ahead[row] = span.stop - position - 1

    def _turn(self, row: int, request: Request, position: int) -> None:
        """Under M-RoPE, a picture is at one time, and takes as many as its longer side has rows."""
        if not self._vision.mrope_section:
            return
        passed = (span for span in request.images if span.stop <= position)
        self.positions[row] -= sum(s.stop - s.start - max(s.lines, s.columns) for s in passed)
        if span := _span_at(request, position):
            self.positions[row] -= position - span.start
            self._image_rows().cells[row] = divmod(position - span.start, span.columns)

    def _image_rows(self) -> ImageRows:
        self.images = self.images or ImageRows(self._vision)
        return self.images


def _span_at(request: Request, position: int) -> ImageSpan | None:
    spans = request.images
    index = bisect_right(spans, position, key=lambda span: span.stop)
    return spans[index] if index < len(spans) and spans[index].start <= position else None
