"""How models mark their reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlcspec.text import harmony


@dataclass(frozen=True)
class ThoughtFormat:
    opener: str
    closer: str
    label: str = ""  # follows the opener, and is no part of the thought
    inner_gap: str = ""  # inside each mark
    outer_gap: str = ""  # before the answer
    answer_tags: tuple[str, str] | None = None  # around the answer that follows a thought

    @property
    def opening(self) -> str:
        return self.opener + self.label + self.inner_gap

    @property
    def closing(self) -> str:
        return self.inner_gap + self.closer + self.outer_gap

    def around(self, text: str) -> str:
        return self.opening + text + self.closing

    def is_open_after(self, text: str) -> bool:
        return text.rfind(self.opener) > text.rfind(self.closer)


THINK = ThoughtFormat("<think>", "</think>", inner_gap="\n", outer_gap="\n\n")
GRANITE = ThoughtFormat("<think>", "</think>", answer_tags=("<response>", "</response>"))
HARMONY = ThoughtFormat(harmony.opening("analysis"), harmony.NEXT_MESSAGE)
THOUGHT_FORMATS = (
    THINK,
    ThoughtFormat("[THINK]", "[/THINK]"),
    ThoughtFormat("<|channel>", "<channel|>", label="thought\n"),
)

# Template variables that turn reasoning off and on. The first that a template reads is its switch.
SWITCHES = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning_effort": ("none", "high"),
}
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


def nearest_effort(wanted: str, accepted: Sequence[str]) -> str | None:
    """The higher of two that are as near. `accepted` is in the order of EFFORTS."""
    if wanted not in EFFORTS or not accepted:
        return None
    return min(reversed(accepted), key=lambda e: abs(EFFORTS.index(e) - EFFORTS.index(wanted)))
