"""What a small draft reads of a long text: its start, and its latest part.

Reading a whole long prompt would cost more than drafting saves. The start is kept because models
rest their attention there, and because it often holds the instructions.

Tokens keep their true distances, so the KV that one excerpt left in a slot serves any other. Only
when a text outgrows the draft's context does its latest part move up, by whole *laps*, and is then
read anew.
"""

from array import array
from dataclasses import dataclass

import numpy as np

from mlcspec.engine.batch import Batch
from mlcspec.engine.request import Request
from mlcspec.engine.slots import Slots
from mlcspec.engine.speculation.tree import Node
from mlcspec.engine.without_images import Drafted
from mlcspec.runtime.rows import Rows

START, RECENT = 64, 1024


@dataclass(frozen=True)
class ExcerptSizes:
    context: int  # the draft's

    @property
    def start(self) -> int:
        return min(START, self.context // 16)

    @property
    def recent(self) -> int:
        """Tokens that it must have read. It sees up to twice as many, if it has read those."""
        return min(RECENT, self.context // 4)

    @property
    def lap(self) -> int:
        return self.context - self.start - self.recent

    def is_long(self, length: int) -> bool:
        """A shorter text is read whole."""
        return self.start > 0 and length > min(START + RECENT, self.context - 1)

    def laps(self, length: int) -> int:
        """As few as bring a text of this length inside the context."""
        return max((length - self.context) // self.lap + 1, 0)


class Excerpt:
    """Of one request, for one round."""

    def __init__(self, text: Drafted, slots: Slots, sizes: ExcerptSizes) -> None:
        length, start, own = len(text.tokens), sizes.start, text.slots
        laps, required = sizes.laps(length), length - sizes.recent
        self._start, self._shift = start, laps * sizes.lap
        self.mark = laps + 1  # of its latest part, in `Slots.draft_has_kv`
        earliest = max(start + self._shift, required - sizes.recent)

        def lacking(first: int, stop: int, mark: int) -> list[int]:
            marks = slots.draft_has_kv[np.frombuffer(own[first:stop], np.int32)]
            return [*(first + np.flatnonzero(marks != mark)).tolist(), stop]

        self._first = max([earliest - 1, *lacking(earliest, required, self.mark)[:-1]]) + 1
        # It reads nothing twice in a lap, or two requests in different laps might do so by turns.
        known = text.drafted if sizes.laps(text.drafted + 1) == laps else 0
        text.drafted = lacking(max(required, known), length - 1, self.mark)[0]
        self.pending = [*range(lacking(0, start, 1)[0], start), *range(text.drafted, length)]
        self.slots: array[int] = own[:start] + own[self._first :]

    def count_and_position(self, position: int) -> tuple[int, int]:
        """The slots that the text's token sees, and the position at which the draft runs it."""
        if position < self._start:
            return position + 1, position
        return self._start + position - self._first + 1, position - self._shift


class ExcerptBatch(Batch):
    """Requests that have no excerpt are read whole, but for their pictures."""

    def __init__(self, excerpts: dict[Request, Excerpt], earlier: Rows | None) -> None:
        super().__init__(0, earlier)
        self._excerpts = excerpts

    def add_token(self, request: Request, position: int) -> int:
        count, at = self._count_and_position(request, position)
        token = request.without_images.tokens[position]
        return self.add(token, self._place(request), count, position=at)

    def add_node(self, node: Node) -> int:
        request, branch = node.request, node.branch()
        count, root = self._count_and_position(request, len(request.without_images.tokens) - 1)
        return self.add(
            node.token, self._place(request), count, branch, position=root + len(branch)
        )

    def _count_and_position(self, request: Request, position: int) -> tuple[int, int]:
        excerpt = self._excerpts.get(request)
        return excerpt.count_and_position(position) if excerpt else (position + 1, position)

    def _place(self, request: Request) -> int:
        text = request.without_images
        if request in self._excerpts and text not in self._places:
            self._places[text] = self.share(self._excerpts[request].slots, text)
        return self.place_of(text)
