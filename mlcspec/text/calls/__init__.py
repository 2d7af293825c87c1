"""The notations in which models call tools, and which of them a template teaches."""

from mlcspec.text.calls.base import CallFormat
from mlcspec.text.calls.gemma import GemmaCalls
from mlcspec.text.calls.json_calls import Hermes, JsonList, Llama, MistralNamed
from mlcspec.text.calls.qwen_xml import QwenXml

HERMES = Hermes()
LLAMA = Llama()
FORMATS = {
    "gemma": GemmaCalls(),
    "qwen-xml": QwenXml(),
    "mistral": MistralNamed(),
    "mistral-list": JsonList("[TOOL_CALLS]"),
    "granite": JsonList("<|tool_call|>"),
    "hermes": HERMES,
    "llama": LLAMA,
}


def find_call_format(evidence: str) -> CallFormat | None:
    """`evidence` is a call as the template prints it or, if it prints none, all that it can say."""
    squashed = "".join(evidence.split())
    return next((each for each in FORMATS.values() if each.sign.search(squashed)), None)
