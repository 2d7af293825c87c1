"""A message's content, which every API gives as text or as a list of typed parts.

Whatever a part holds as text or as an image is passed on. Other media become a placeholder.
"""

import base64
import json
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from mlcspec.api.fields import JsonObject, Listed, RequestObject, TypedObject, by_type
from mlcspec.errors import RequestError
from mlcspec.text.prompts.image_parts import placeholder
from mlcspec.vision.sources import IMAGE_TYPES

Said = str | list[dict[str, Any]]  # a message's content: text, or parts if there is more than text

_MEDIA = ("image", "audio", "video", "file", "document")  # each API's types contain one of these
_OPAQUE_KEY = re.compile(
    r"id|.*_id|encrypted_.*|signature|fingerprint|caller|citations|cache_control|prompt_cache_.*"
)
_TEXT_URL = re.compile(r"data:(?:text/|application/(?:json|xml|yaml|x-yaml))[^,]*;base64,")


class ContentPart(TypedObject):
    """By itself, a part that holds nothing to read, such as another provider's encrypted one."""

    @property
    def medium(self) -> str | None:
        """What the part is, if no model can read it."""
        return None

    def as_text(self) -> str:
        return ""

    def said(self) -> Said:
        return placeholder(self.medium) if self.medium else self.as_text()


class OtherEntry(ContentPart):
    """A part or an item of a type that has no class here. The model reads its fields as JSON."""

    fields: JsonObject

    @property
    def medium(self) -> str | None:
        return next((medium for medium in _MEDIA if medium in self.type), None)

    def as_text(self) -> str:
        kept = _without_opaque(self.fields)
        return readable(kept) if kept.keys() - {"type"} else ""


class TextPart(ContentPart):
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))

    def as_text(self) -> str:
        return self.text


class ImagePart(ContentPart):
    """Its fields are checked when it is read, since a model that cannot see reads none."""

    image_url: Any = None  # OpenAI's
    file_id: Any = None
    detail: Any = None  # each model has a resolution of its own
    source: Any = None  # Anthropic's
    data: Any = None  # MCP's
    image: Any = None  # transformers'
    url: Any = None
    image_pil: Any = None  # vLLM's

    def as_text(self) -> str:
        return placeholder("image")

    def said(self) -> Said:
        return [dict(self)]


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_TEXT_PARTS: dict[str, type[ContentPart]] = dict.fromkeys(
    ["", "text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"], TextPart
)
_INNER_PARTS = _TEXT_PARTS | dict.fromkeys(IMAGE_TYPES, ImagePart)
_InnerPart = Annotated[ContentPart, by_type(_INNER_PARTS, OtherEntry)]
_InnerContent = Annotated[Listed[_InnerPart], BeforeValidator(as_parts)]


class ThinkingPart(ContentPart):
    # Anthropic's is text, and Mistral's a list of parts.
    thinking: _InnerContent = Field([], validation_alias=AliasChoices("thinking", "text"))
    signature: str = ""  # not checked

    def as_text(self) -> str:
        return text_of(self.thinking)


class SearchResultPart(ContentPart):
    title: str = ""
    source: str = ""
    content: _InnerContent = []

    def as_text(self) -> str:
        return lines([self.title, self.source, text_of(self.content)])


class DocumentSource(TypedObject):
    media_type: str = ""
    data: str = ""
    content: _InnerContent = []

    @cached_property
    def text(self) -> str | None:
        if self.type in ("text", "content"):
            return self.data or text_of(self.content)
        return _decoded(f"data:{self.media_type};base64,{self.data}")


class DocumentPart(ContentPart):
    source: DocumentSource = DocumentSource()
    title: str = ""
    context: str = ""

    @property
    def medium(self) -> str | None:
        return "document" if self.source.text is None else None

    def as_text(self) -> str:
        return lines([self.title, self.context, self.source.text])

    def said(self) -> Said:
        if self.source.type != "content" or self.source.data:
            return super().said()
        return together([self.title, self.context, said_in(self.source.content)])


class InlineFile(RequestObject):
    filename: str = ""
    file_data: str = ""


class FilePart(InlineFile, ContentPart):
    file: InlineFile | None = None  # Chat Completions nests it

    @cached_property
    def text(self) -> str | None:
        return _decoded((self.file or self).file_data)

    @property
    def medium(self) -> str | None:
        return "file" if self.text is None and not self._image else None

    @property
    def _image(self) -> ImagePart | None:
        url = (self.file or self).file_data
        return ImagePart(type="image", url=url) if url.startswith("data:image/") else None

    def as_text(self) -> str:
        return lines([(self.file or self).filename, self.text])

    def said(self) -> Said:
        return image.said() if (image := self._image) else super().said()


PARTS = _INNER_PARTS | {
    "thinking": ThinkingPart,
    "reasoning": ThinkingPart,
    "redacted_thinking": ContentPart,
    "search_result": SearchResultPart,
    "document": DocumentPart,
    "file": FilePart,
    "input_file": FilePart,
    "container_upload": FilePart,
}
Content = Annotated[
    Listed[Annotated[ContentPart, by_type(PARTS, OtherEntry)]], BeforeValidator(as_parts)
]


def text_of(parts: Iterable[ContentPart]) -> str:
    """Media stay in a client's history, where a refusal would repeat on every later turn."""
    return lines(placeholder(part.medium) if part.medium else part.as_text() for part in parts)


def said_in(parts: Iterable[ContentPart]) -> Said:
    return together(part.said() for part in parts)


def together(contents: Iterable[Said | None]) -> Said:
    """Neighbouring texts become lines of one."""
    parts = (part for content in contents if content for part in as_parts(content))
    merged: list[dict[str, Any]] = []
    for is_text, group in groupby(parts, lambda part: part["type"] == "text"):
        run = [*group]
        merged += as_parts(lines(part["text"] for part in run)) if is_text else run
    is_plain = all(part["type"] == "text" for part in merged)
    return lines(part["text"] for part in merged) if is_plain else merged


def lines(texts: Iterable[str | None]) -> str:
    """Without a line end between them, the parts 12 and 34 would read as 1234."""
    return "\n".join(filter(None, texts))


def refuse_media(question: Iterable[ContentPart], param: str) -> None:
    """For what the user asks right now, which cannot be answered without them.

    Not for a message beside a tool's result: clients put that tool's images there.
    """
    if medium := next((part.medium for part in question if part.medium), None):
        raise RequestError(
            f"{param}: only text and image parts are read. Leave the {medium} out.", param
        )


def readable(value: Any) -> str:
    """As JSON, without the ids, ciphertext and encoded media that mean nothing to a model."""
    value = _without_opaque(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _without_opaque(value: Any) -> Any:
    match value:
        case list():
            return [*map(_without_opaque, value)]
        case {"type": "base64"}:
            return placeholder("file")
        case dict():
            kept = (key for key in value if not _OPAQUE_KEY.fullmatch(str(key)))
            return {key: _without_opaque(value[key]) for key in kept if value[key] is not None}
        case str() if re.match(r"data:[^,\s]*;base64,", value):
            return placeholder("file")
    return value


def _decoded(url: str) -> str | None:
    """The text in a data URL, if that is what it holds."""
    try:
        header = _TEXT_URL.match(url)
        return header and base64.b64decode(url[header.end() :]).decode()
    except ValueError:
        return None
