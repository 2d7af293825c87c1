"""Conversation templates and their stop tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from mlcspec.errors import MlcspecError

OWN = "model"  # the name of the template that came with the checkpoint


@dataclass(frozen=True)
class Template:
    name: str
    source: str  # Jinja
    stops: tuple[str, ...] = ()  # a stop token if the tokenizer has it, otherwise a stop string
    bos: bool | None = False  # put BOS before the rendered text; None: if plain text gets one
    system_message: str | None = None  # for conversations that bring none
    variables: Mapping[str, Any] = field(default_factory=dict)
    needs_parts: bool = False  # it prints a message's content only if that is a list of parts


_ASSISTANT = "You are a helpful, respectful and honest assistant."
_VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the user's questions."
)
_LLAMA_3_STOPS = ("<|end_of_text|>", "<|eot_id|>")
_QWEN_STOPS = ("<|im_end|>", "<|endoftext|>")

# name: (file, stops, bos, system message)
_BUILT_IN: dict[str, tuple[str, tuple[str, ...], bool | None, str | None]] = {
    "llama-2": ("llama-2", ("</s>", "[INST]"), True, _ASSISTANT),
    "llama-3": ("llama-3", _LLAMA_3_STOPS, True, _ASSISTANT),
    "llama-3_1": ("llama-3", (*_LLAMA_3_STOPS, "<|eom_id|>"), True, _ASSISTANT),
    "chatml": ("chatml", ("<|im_end|>",), None, None),
    "vicuna_v1.1": ("vicuna", ("</s>",), True, _VICUNA),
    "mistral_default": ("mistral", ("</s>",), True, None),
    "qwen2": ("chatml", _QWEN_STOPS, None, "You are a helpful assistant."),
    "qwen3": ("qwen3", _QWEN_STOPS, None, None),
    "gemma_instruction": ("gemma", ("<end_of_turn>", "<eos>"), True, None),
    "LM": ("plain", (), None, None),
}
NAMES = tuple(_BUILT_IN)
CHOICES = f"--conv-template with one of {', '.join(NAMES[:-1])}, or LM for no markup"


def named(name: str) -> Template:
    if name not in _BUILT_IN:
        raise MlcspecError(
            f"There is no conversation template called {name!r}. Pass {CHOICES}; "
            "or leave it out to use the model's own."
        )
    file, stops, bos, system_message = _BUILT_IN[name]
    return Template(name, source_of(file), stops, bos, system_message)


def from_mlc(conversation: Mapping[str, Any]) -> Template:
    """The template that an MLC-LLM `conv_template` object spells out."""
    conversation = _without_functions(conversation)
    examples = [{"role": role, "content": text} for role, text in conversation["messages"]]
    variables = {"conversation": conversation, "examples": examples}
    name, system_message = conversation["name"] or "MLC-LLM", conversation["system_message"]
    return Template(name, source_of("mlc"), system_message=system_message, variables=variables)


def _without_functions(part: Any) -> Any:
    """MLC-LLM empties this slot wherever it stands, unless a request brings functions."""
    if isinstance(part, str):
        return part.replace("{function_string}", "")
    if isinstance(part, Mapping):
        return {key: _without_functions(value) for key, value in part.items()}
    return [*map(_without_functions, part)] if isinstance(part, list | tuple) else part


def source_of(file: str) -> str:
    return files(__name__).joinpath(f"{file}.jinja").read_text(encoding="utf-8")
