"""Harmony, gpt-oss's format. A reply is a run of messages, each with a header and a body.

<|start|>assistant<|channel|>analysis<|message|>Reasoning<|end|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{}<|call|>
<|start|>assistant<|channel|>final<|message|>The answer<|return|>
"""

import re
from dataclasses import dataclass

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"  # only the last two end a reply
MARKS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
NEXT_MESSAGE = f"{END}{START}assistant"
FUNCTIONS = "functions."  # before the name of a caller's tool

_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


def opening(channel: str) -> str:
    """What follows the role, in the header of a message that calls nothing."""
    return CHANNEL + channel + MESSAGE


@dataclass(frozen=True)
class Header:
    channel: str
    recipient: str  # empty, unless the message is a call

    @classmethod
    def read(cls, text: str) -> "Header":
        """The recipient may stand before the channel or after it. A channel's last name counts."""
        channel, recipient = (["", *each.findall(text)] for each in (_CHANNEL, _RECIPIENT))
        return cls(channel[-1], "" if recipient[-1] == "assistant" else recipient[-1])
