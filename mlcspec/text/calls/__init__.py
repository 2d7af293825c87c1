"""The notations in which models call tools, and which of them a template teaches."""

from mlcspec.text.calls.base import CallFormat
from mlcspec.text.calls.gemma import GemmaCalls
from mlcspec.text.calls.harmony import HarmonyCalls
from mlcspec.text.calls.json_calls import Hermes, JsonList, LlamaCalls, MistralNamed
from mlcspec.text.calls.qwen_xml import QwenXml

LLAMA, HARMONY_CALLS = LlamaCalls(), HarmonyCalls()
_FORMATS = (  # the more particular signs first
    GemmaCalls(),
    QwenXml(),
    MistralNamed(),
    JsonList("[TOOL_CALLS]"),
    JsonList("<|tool_call|>", names_last=True),  # Granite
    Hermes(),
    LLAMA,
)


def find_call_format(evidence: str) -> CallFormat | None:
    """`evidence` is a call as the template prints it or, if it prints none, all that it can say."""
    squashed = "".join(evidence.split())
    return next((each for each in _FORMATS if each.sign.search(squashed)), None)
