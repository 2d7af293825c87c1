"""Carries a conversation's pictures through its rewriting and its template, into the prompt."""

import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from mlcspec.errors import ContextLengthError, RequestError
from mlcspec.text.prompts.messages import Message
from mlcspec.vision.picture import Picture
from mlcspec.vision.tokens import PictureTokens


class PictureTags:
    """While messages are joined and moved, each picture is a tag in the text of its own."""

    def __init__(self, tokens: PictureTokens | None, context_size: int | None) -> None:
        self.pictures: list[Picture] = []  # in the prompt's order
        self._tokens, self._given = tokens, list[Picture]()
        self._context_size = context_size
        self._tag = secrets.token_hex(16)  # no caller's text can hold it

    def tag(self, picture: Picture) -> str:
        self._given.append(picture)
        return f"{self._tag}{len(self._given) - 1}{self._tag}"

    def as_parts(self, message: Message, prints_images: Callable[[str, str], bool]) -> Message:
        """Or, where the template would drop or refuse an image, with its tokens in the text."""
        if not (self._tokens and self._tag in message["content"]):
            return message
        pieces = re.split(f"{self._tag}(\\d+){self._tag}", message["content"])
        self.pictures += (self._given[int(number)] for number in pieces[1::2])
        if "tool_calls" in message or not prints_images(message["role"], self._tokens.placeholder):
            return message | {"content": self._tokens.written.join(pieces[::2])}
        parts: list[Mapping[str, Any]] = [
            {"type": "image"} if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(pieces)
            if piece
        ]
        return message | {"content": parts}

    def expanded(self, prompt: str) -> str:
        """A placeholder that a caller spelled has been escaped, so these are the template's."""
        if not (self._tokens and self._given):
            return prompt
        rows = sum(map(self._tokens.count, self._given))
        if self._context_size and rows > self._context_size:
            raise ContextLengthError(
                f"The images take {rows} tokens, and the context holds {self._context_size}. Send "
                "fewer or smaller ones, or start with a larger context_window_size.",
                "messages",
                sizes=(rows, self._context_size - 1),
            )
        first, *rests = prompt.split(self._tokens.placeholder)
        if not len(rests) == len(self.pictures) == len(self._given):
            raise RequestError(
                f"The chat template prints {len(rests)} of the {len(self._given)} images. "
                "Serve the model's own template.",
                "messages",
            )
        texts = map(self._tokens.text_of, self.pictures)
        return first + "".join(text + rest for text, rest in zip(texts, rests, strict=True))
