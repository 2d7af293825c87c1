"""What to run and what comes of it, apart from any wire format. All of it can be pickled."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from mlcspec.engine.types import Guesser, Output, Sampling, Usage
from mlcspec.text.tokenizer import Tokenizer


class Model(Protocol):
    """What making a job and spelling out its answers need to know. That takes no weights."""

    name: str
    tokenizer: Tokenizer
    context_size: int

    def sampling(self, **fields: Any) -> Sampling: ...


@dataclass(frozen=True)
class Job:
    """Its seed is fixed, so it gives the same tokens wherever it runs."""

    prompts: list[list[int]]
    sampling: Sampling
    n: int = 1  # answer j to prompt i has the index i * n + j
    chat: bool = False
    stream: bool = False  # otherwise each answer comes in one step


@dataclass(frozen=True)
class Text:
    text: str


Part = Text


@dataclass(frozen=True)
class Ending:
    reason: Literal["stop", "length"]
    usage: Usage


@dataclass
class Step:
    """What is new in one answer. Each part comes with who guessed the token that released it."""

    output: Output
    parts: list[tuple[Part, Guesser | None]] = field(default_factory=list)
    ending: Ending | None = None

    @property
    def index(self) -> int:
        return self.output.index
