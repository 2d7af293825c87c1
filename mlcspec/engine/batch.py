"""Requests and tree nodes as the rows of one batch."""

from bisect import bisect_right

from mlcspec.engine.request import Request
from mlcspec.engine.speculation.tree import Node
from mlcspec.runtime.image_rows import ImageRows
from mlcspec.runtime.rows import Rows
from mlcspec.spec.vision import Vision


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
    """Of a target that has a tower."""

    def __init__(self, vision: Vision) -> None:
        super().__init__()
        self._vision = vision

    def add_token(self, request: Request, position: int) -> int:
        row, spans = super().add_token(request, position), request.images
        passed = bisect_right(spans, position, key=lambda span: span.stop)
        self.positions[row] -= self._positions_saved(request, passed)
        if passed == len(spans) or (index := position - (span := spans[passed]).start) < 0:
            return row
        self.images = images = self.images or ImageRows(self._vision)
        images.rows.append(row)
        images.keys[row], self.tokens[row] = span.keys[index], self._vision.pad_id
        images.embeddings.append(request.embeddings[span.picture][span.view][index])
        images.cells.append(divmod(index, span.columns))
        images.ahead.append(span.stop - position - 1)
        if self._vision.mrope_section:  # all of a picture is at one time
            self.positions[row] -= index
        return row

    def add_node(self, node: Node) -> int:
        row = super().add_node(node)
        self.positions[row] -= self._positions_saved(node.request, len(node.request.images))
        return row

    def _positions_saved(self, request: Request, spans: int) -> int:
        """Under M-RoPE, a picture takes only as many as its longer side has rows."""
        passed = request.images[:spans] if self._vision.mrope_section else ()
        return sum(span.stop - span.start - max(span.lines, span.columns) for span in passed)
