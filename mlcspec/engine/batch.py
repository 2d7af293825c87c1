"""Requests and tree nodes as the rows of one batch."""

from mlcspec.engine.request import Request
from mlcspec.engine.speculation.tree import Node
from mlcspec.runtime.rows import Rows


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
