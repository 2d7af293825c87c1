"""Reads a conversation's images, within the limits of one request.

One that cannot be read is refused if the user has just sent it. Anywhere else a note tells the
model why it is missing: it stays in a client's history, where a refusal would repeat on every turn.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from mlcspec.errors import ContextLengthError, ImageError, RequestError
from mlcspec.log import logger
from mlcspec.templates.pool import RenderBudget
from mlcspec.vision.access import MediaAccess
from mlcspec.vision.decoding import opened, pixel_count
from mlcspec.vision.picture import Picture
from mlcspec.vision.sources import bytes_of, is_image, source_of
from mlcspec.vision.tokens import PictureTokens

MOST_TOTAL_BYTES = 128 * 2**20
MOST_TOTAL_PIXELS = 500_000_000
FETCH_S = 20.0  # for all of a request's addresses

_Messages = Sequence[Mapping[str, Any]]
_Place = tuple[int, int]  # of the message, and of the part in it
_decoding = threading.Semaphore(2)  # each may take a gigabyte for a moment


def placeholder(medium: str) -> str:
    sense = "hear" if medium == "audio" else "see"
    return f"[{medium} left out: you read only text, so you cannot {sense} it. If asked, say so.]"


def with_pictures(
    messages: _Messages,
    picture_tokens: Callable[[], PictureTokens],
    access: MediaAccess,
    continues: bool,
) -> _Messages:
    """Each image part becomes a Picture or a note. `picture_tokens` raises if none can be seen."""
    if not (parts := dict(_image_parts(messages))):
        return messages
    question = _question(messages, continues)
    try:
        if not access.most_images:
            raise RequestError(
                "--limit-mm-per-prompt allows no images. Leave the image out.", "messages"
            )
        tokens = picture_tokens()
    except RequestError:
        if any(index == question for index, _ in parts):
            raise
        return _replaced(messages, dict.fromkeys(parts, placeholder("image")))
    if len(parts) > access.most_images:
        raise ContextLengthError(
            f"The conversation has {len(parts)} images, and the limit is {access.most_images}. "
            "Leave some out, or raise --limit-mm-per-prompt.",
            "messages",
        )
    with RenderBudget.current().giving_way():
        return _replaced(messages, _Reader(parts, question, tokens, access).read())


def _question(messages: _Messages, continues: bool) -> int | None:
    """The message that the user has just sent, if that is what the model is to answer."""
    roles = [isinstance(message, Mapping) and message.get("role") for message in messages]
    if continues and roles[-1] == "assistant":
        roles.pop()
    while roles[1:] and roles[-1] in ("system", "developer"):
        roles.pop()
    # Clients put a tool's images in a message beside its result.
    return None if "tool" in roles[-2:] else len(roles) - 1


class _Reader:
    def __init__(
        self,
        parts: Mapping[_Place, Mapping[str, Any]],
        question: int | None,
        tokens: PictureTokens,
        access: MediaAccess,
    ) -> None:
        self._parts, self._question, self._tokens, self._access = parts, question, tokens, access
        self._results: dict[_Place, Picture | str] = {}

    def read(self) -> dict[_Place, Picture | str]:
        for place, source in self._within_limits().items():
            with _decoding, self._excusing(place):
                picture = Picture.read(source) if isinstance(source, bytes) else Picture.of(source)
                self._tokens.count(picture)  # a family may refuse its shape
                self._results[place] = picture
        return self._results

    def _within_limits(self) -> dict[_Place, Any]:
        """Each one's bytes, or Pillow's image. Nothing is decoded until all have been measured."""
        from PIL.Image import Image

        sources, size, pixels, deadline = {}, 0, 0, time.monotonic() + FETCH_S
        for place, part in self._parts.items():
            with self._excusing(place):
                if not isinstance(source := source_of(part), Image):
                    source = bytes_of(source, self._access, deadline)
                    size += len(source)
                pixels += pixel_count(opened(source) if isinstance(source, bytes) else source)
                sources[place] = source
            if size > MOST_TOTAL_BYTES or pixels > MOST_TOTAL_PIXELS:
                raise ContextLengthError(
                    f"Together the images have over {MOST_TOTAL_BYTES >> 20} MiB or "
                    f"{MOST_TOTAL_PIXELS // 10**6} million pixels. Scale them down, or leave some "
                    "out.",
                    "messages",
                )
        return sources

    @contextmanager
    def _excusing(self, place: _Place) -> Iterator[None]:
        RenderBudget.current().check()
        try:
            yield
        except RequestError as error:
            cause = f"The image {error}" if isinstance(error, ImageError) else str(error)
            if place[0] == self._question:
                beside = [each for each in self._parts if each[0] == place[0]]
                which = f"Image {beside.index(place) + 1} of {len(beside)}: " * (len(beside) > 1)
                raise RequestError(which + cause, "messages") from None
            logger.debug(f"An earlier image is left out. {cause}")
            self._results[place] = f"[image left out, so you cannot see it. {cause}]"


def _image_parts(messages: _Messages) -> Iterator[tuple[_Place, Mapping[str, Any]]]:
    for index, message in enumerate(messages):
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list | tuple):
            yield from (((index, at), part) for at, part in enumerate(content) if is_image(part))


def _replaced(messages: _Messages, results: Mapping[_Place, Picture | str]) -> _Messages:
    messages = list(messages)
    for index in {index for index, _ in results}:
        asked = enumerate(messages[index]["content"])
        parts: list[Any] = [results.get((index, at), part) for at, part in asked]
        notes = {at for at in range(len(parts)) if isinstance(results.get((index, at)), str)}
        content: list[Any] = []
        for at, given in enumerate(parts):
            part: Any = {"type": "text", "text": given} if at in notes else given
            if {at, at - 1} & notes and content and _is_text(content[-1]) and _is_text(part):
                part = {"type": "text", "text": f"{content.pop()['text']}\n{part['text']}"}
            content.append(part)  # so a note has a line of its own
        messages[index] = {**messages[index], "content": content}
    return messages


def _is_text(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
