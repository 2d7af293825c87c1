"""Renders a chat template, within limits on time and memory."""

import io
import marshal
import pickle
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import jinja2

from mlcspec.errors import MlcspecError, RequestError
from mlcspec.templates import CHOICES, Template, pool
from mlcspec.templates.dialect import ENVIRONMENT


@lru_cache(maxsize=16)
def compiled(source: str) -> bytes:
    """Python code, as a worker loads it."""
    try:
        return marshal.dumps(ENVIRONMENT.compile(source))
    except jinja2.TemplateSyntaxError as error:
        raise MlcspecError(
            f"The model's chat template is not valid Jinja (line {error.lineno}: {error.message}). "
            f"Mend it, or pass {CHOICES}."
        ) from None


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A role may be a member of the caller's own enum, which a worker cannot import."""
        return (str, (str.__str__(value),)) if isinstance(value, str) else NotImplemented


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(text := message["content"], str):
        return message
    return {**message, "content": [{"type": "text", "text": text}]}


def render(
    template: Template, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
) -> str:
    """The conversation as one text. `variables` holds `bos_token`, `tools` and their like."""
    if template.system_message and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": template.system_message}, *messages]
    if template.needs_parts:
        messages = [*map(_in_parts, messages)]
    defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
    inputs = io.BytesIO()
    try:
        _Pickler(inputs).dump({**defaults, **variables, **template.variables, "messages": messages})
    except Exception as error:  # an object decides how its pickling fails
        raise RequestError(
            f"A chat template takes plain data, such as text, lists and dicts: {error}.", "messages"
        ) from None
    return pool.run(compiled(template.source), inputs.getvalue())
