"""The engine's text for a chat: the whole reply, up to a stop string in its answer."""

from mlcspec.text.replies.base import ReplyParser


class OutputText:
    """Stands in for a TextStream. It stops at the token where any equal parser does."""

    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser

    @property
    def stopped(self) -> bool:
        return self._parser.stop_string is not None

    def push(self, token: int) -> str:
        self._parser.push([token])
        return self._parser.take_text()

    def finish(self) -> str:
        self._parser.finish(cut=True)
        return self._parser.take_text()
