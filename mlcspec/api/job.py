"""What to run and what comes of it, apart from any wire format. All of it can be pickled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from mlcspec.engine.types import DraftSource, Output, Sampling, Usage
from mlcspec.text.prompts.chat_tokenizer import ChatTokenizer
from mlcspec.text.replies.parts import Part
from mlcspec.text.tokenizer.tokenizer import Encoded
from mlcspec.text.tools import Call, Toolset
from mlcspec.vision.picture import Picture

Released = tuple[Part, DraftSource | None]  # a part, and who guessed the token that completed it
FinishReason = Literal["stop", "length", "tool_calls"]


class ServedModel(Protocol):
    """What making a job and spelling out its answers need to know. That takes no weights."""

    name: str
    tokenizer: ChatTokenizer
    context_size: int

    def sampling(self, **fields: Any) -> Sampling: ...

    def chat_prompt(
        self, messages: Sequence[Mapping[str, Any]], most_tokens: int | None, **options: Any
    ) -> Encoded: ...


@dataclass(frozen=True)
class Job:
    """Once its seed is set, it gives the same tokens wherever it runs."""

    prompts: list[list[int]]
    sampling: Sampling
    n: int = 1  # answer j to prompt i has the index i * n + j
    stream: bool = False  # otherwise each answer comes in one step
    chat: bool = False  # the one prompt is a conversation, so its answers have parts
    tools: Toolset | None = None
    continues: bool = False  # the conversation ends inside a message
    reasoning_budget: int | None = None  # in tokens
    cache_breakpoint: int = 0  # the prompt's tokens that the next question will leave as they are
    pictures: tuple[Picture, ...] = ()  # in the order of their tokens in the conversation

    @property
    def answers(self) -> int:
        return len(self.prompts) * self.n


@dataclass(frozen=True)
class Ending:
    reason: FinishReason
    usage: Usage
    reasoning_tokens: int = 0
    stop_string: str | None = None
    cut_call: str | None = None  # the text of a call that a limit cut. It is in no part


@dataclass
class Step:
    """What is new in one answer: the engine's tokens, and in a chat the parts that they make."""

    output: Output
    released: list[Released] = field(default_factory=list)
    ending: Ending | None = None

    @property
    def index(self) -> int:
        return self.output.index

    def runs(self) -> list[list[Released]]:
        """Neighbouring text, neighbouring reasoning, and each call by itself."""
        runs: list[list[Released]] = []
        for part, guessed_by in self.released:
            if isinstance(part, Call) or not runs or type(part) is not type(runs[-1][0][0]):
                runs.append([])
            runs[-1].append((part, guessed_by))
        return runs
