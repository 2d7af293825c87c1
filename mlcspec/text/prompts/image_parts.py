"""Reads a conversation's images, within the limits of one request.

A model that sees gets every image, or the request is refused. For one that cannot, only the user's
question is refused: elsewhere an image becomes a note, or a refusal would repeat on every turn.
"""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from mlcspec.errors import ContextLengthError, ImageError, RequestError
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


def placeholder(medium: str) -> str:
    sense = "hear" if medium == "audio" else "see"
    return f"[{medium} left out: you read only text, so you cannot {sense} it. If asked, say so.]"


def with_pictures(
    messages: _Messages,
    picture_tokens: Callable[[], PictureTokens],
    access: MediaAccess,
    continues: bool = False,
    cache_salt: str | None = None,
) -> _Messages:
    """Each image part becomes a Picture or a note. `picture_tokens` raises if none can be seen."""
    if not (parts := dict(_image_parts(messages))):
        return messages
    try:
        if not access.most_images:
            raise RequestError(
                "--limit-mm-per-prompt allows no images. Leave the image out.", "messages"
            )
        tokens = picture_tokens()
    except RequestError:
        if _question(messages, continues) in {index for index, _ in parts}:
            raise
        return [*map(_with_notes, messages)]
    if len(parts) > access.most_images:
        raise ContextLengthError(
            f"The conversation has {len(parts)} images, and the limit is {access.most_images}. "
            "Leave some out, or raise --limit-mm-per-prompt.",
            "messages",
        )
    with (budget := RenderBudget.current()).giving_way():
        pictures = _Reader(messages, parts, access).read(tokens, (budget.caller, cache_salt))
    messages = list(messages)
    for index in {index for index, _ in parts}:
        given = enumerate(messages[index]["content"])
        content = [pictures.get((index, at), part) for at, part in given]
        messages[index] = {**messages[index], "content": content}
    return messages


def _question(messages: _Messages, continues: bool) -> int | None:
    """The message that the user has just sent, if that is what the model is to answer."""
    roles = [isinstance(message, Mapping) and message.get("role") for message in messages]
    if continues and roles[-1] == "assistant":
        roles.pop()
    while roles[1:] and roles[-1] in ("system", "developer"):
        roles.pop()
    # Clients put a tool's images in a message beside its result.
    return None if "tool" in roles[-2:] else len(roles) - 1


@dataclass
class _Reader:
    messages: _Messages
    parts: Mapping[_Place, Mapping[str, Any]]
    access: MediaAccess

    def read(self, tokens: PictureTokens, sender: Hashable) -> dict[_Place, Picture]:
        pictures = {}
        for place, source in self._within_limits().items():
            with self._naming(place):
                is_file = isinstance(source, bytes)
                pictures[place] = Picture.read(source, sender) if is_file else Picture.of(source)
                tokens.count(pictures[place])  # a family may refuse its shape
        return pictures

    def _within_limits(self) -> dict[_Place, Any]:
        """Each one's bytes, or Pillow's image. Nothing is decoded until all have been measured."""
        from PIL.Image import Image

        sources, size, pixels, deadline = {}, 0, 0, time.monotonic() + FETCH_S
        for place, part in self.parts.items():
            with self._naming(place):
                if not isinstance(source := source_of(part), Image):
                    source = bytes_of(source, self.access, deadline)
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
    def _naming(self, place: _Place) -> Iterator[None]:
        RenderBudget.current().check()
        try:
            yield
        except RequestError as error:
            cause = f"The image {error}" if isinstance(error, ImageError) else str(error)
            raise RequestError(self._which(place) + cause, "messages") from None

    def _which(self, place: _Place) -> str:
        """Not by its message's index, which each API counts in its own way."""
        which = f"Image {[*self.parts].index(place) + 1} of {len(self.parts)}"
        if self.messages[place[0]].get("role") == "tool":
            return f"{which}, in a tool's result: "
        if place[0] < len(self.messages) - 1:
            return f"{which}, in an earlier message: "
        return f"{which}: " if len(self.parts) > 1 else ""


def _parts_of(message: object) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def _image_parts(messages: _Messages) -> Iterator[tuple[_Place, Mapping[str, Any]]]:
    for index, parts in enumerate(map(_parts_of, messages)):
        yield from (((index, at), part) for at, part in enumerate(parts) if is_image(part))


def _with_notes(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """In place of its images, each on a line of its own."""
    content: list[Any] = []
    for before, given in pairwise([None, *_parts_of(message)]):
        part: Any = {"type": "text", "text": placeholder("image")} if is_image(given) else given
        is_by_note = is_image(given) or is_image(before)
        if is_by_note and content and _is_text(content[-1]) and _is_text(part):
            part = {"type": "text", "text": f"{content.pop()['text']}\n{part['text']}"}
        content.append(part)
    return {**message, "content": content} if content else message


def _is_text(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
