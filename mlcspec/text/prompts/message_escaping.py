"""Which added tokens are a template's markers, and a caller's data with those escaped."""

from collections.abc import Collection, Sequence
from typing import Any

from mlcspec.text.prompts.capabilities import Capabilities
from mlcspec.text.prompts.messages import REASONING_KEYS, Message
from mlcspec.text.thoughts import THINK
from mlcspec.text.tokenizer.escaping import ESCAPE, Escaper


class MessageEscaper:
    """`markers` are the added tokens that a caller's text must not become."""

    def __init__(
        self,
        plain: Capabilities,
        with_tools: Capabilities,
        added: Collection[str],
        special: Collection[str],
    ) -> None:
        """`special`: those of the `added` tokens that are markers whatever the template says."""
        thought, calls = plain.thought, with_tools.call_format
        thought_marks = {thought.opener, thought.closer} if thought else set()
        call_marks = set(calls.marks if calls else ())
        literals = plain.outline.literals | with_tools.outline.literals
        source = "\0".join(literals)
        candidates = {text for text in added if not _is_plain(text.strip())} - {*special}
        frames = plain.frames + with_tools.frames
        self.turn_markers = {*special, *(t for t in candidates if t in frames)} - thought_marks
        ours = {*thought_marks, *call_marks, *plain.result_marks}
        self.markers = self.turn_markers | {
            text for text in added if text in ours or (text in candidates and text in source)
        }

        sought = plain.outline.sought | with_tools.outline.sought
        self.escape = Escaper(self.markers, {*sought, *added}, literals)
        # An earlier answer keeps the model's own marks, for the template to find. With tools it
        # keeps those of a malformed call too, or the model would copy them as ordinary text.
        own = (sought | thought_marks) - self.turn_markers - call_marks
        self._answers = {
            each: Escaper(self.markers - kept, {*sought, *added, *kept}, literals)
            for each, kept in ((plain, own), (with_tools, own | call_marks))
        }
        spelled_out = plain.template.variables.get("conversation", {}).get("roles", ())
        self._roles = {"system", "user", "assistant", "tool", *spelled_out}
        self._roles.update(filter(str.isidentifier, literals))

    def escaped(self, message: Message, capabilities: Capabilities) -> Message:
        """A checked message, with its content as one text."""
        role, runs = message.pop("role"), message.pop("content")
        if role not in self._roles:  # a template may make a marker of it, as in <|{{ role }}|>
            role = self.escape(role[:1]) + ESCAPE + self.escape(role[1:])
        if role == "assistant" and capabilities.is_harmony:
            runs = [(thinks, _without_thought(text)) for thinks, text in runs]
        escape = self._answers[capabilities] if role == "assistant" else self.escape
        runs = [(thinks, (self.escape if thinks else escape)(text)) for thinks, text in runs]
        fields = self.escaped_values(message)
        return {"role": role, **_with_thoughts_placed(role, runs, fields, capabilities)}

    def escaped_values(self, fields: Any) -> dict[str, Any]:
        """A template looks these up by name, so names stay as they are."""
        return {
            key if str(key).isidentifier() else self.escape(key): self.escape(value)
            for key, value in fields.items()
        }


def _with_thoughts_placed(
    role: str, runs: Sequence[tuple[bool, str]], fields: Message, capabilities: Capabilities
) -> Message:
    """Thinking parts and `reasoning_content` each go where the template would print the other."""
    thoughts = [text for thinks, text in runs if thinks]
    reasoning = fields.get("reasoning_content")
    if (thoughts or reasoning) and role == "assistant":
        if not capabilities.prints_thinking_parts:
            runs = [run for run in runs if not run[0]]
            if thoughts and not reasoning:
                fields |= dict.fromkeys(REASONING_KEYS, "\n\n".join(thoughts))
        elif reasoning and not capabilities.prints_reasoning:
            runs = runs if thoughts else [(True, str(reasoning)), *runs]
            fields = {key: value for key, value in fields.items() if key not in REASONING_KEYS}
    marks = capabilities.thought
    texts = (marks.around(text) if thinks and marks else text for thinks, text in runs)
    return {"content": "".join(texts), **fields}


def _without_thought(text: str) -> str:
    """An Engine's text has Harmony's reasoning in tags, which its template would not drop."""
    _, closed, answer = text.partition(THINK.closing)
    return answer if closed and text.startswith(THINK.opening) else text


def _is_plain(text: str) -> bool:
    """Some vocabularies add runs of spaces, or single letters and digits, as tokens."""
    return len(text) <= 1 and (text.isascii() or text.isalnum())
