"""What the door and a replica send each other."""

from dataclasses import dataclass, field

from mlcspec.api.job import Job, Step
from mlcspec.artifact.config import ChatConfig
from mlcspec.engine.front import Front
from mlcspec.engine.stats import Stats
from mlcspec.engine.types import Output
from mlcspec.errors import MlcspecError
from mlcspec.host.files import short_digest
from mlcspec.text.tokenizer import Tokenizer
from mlcspec.text.tokenizer_files import TokenizerFiles


@dataclass(frozen=True)
class Card:
    """All that the door needs of a model, so that it needs none of its files."""

    name: str
    config: ChatConfig
    files: TokenizerFiles
    conv_template: str | None
    context_size: int

    @property
    def vocabulary(self) -> str:
        return short_digest(sorted(self.files.contents.items()))

    def front(self) -> Front:
        tokenizer = Tokenizer(self.files, self.config, self.conv_template)
        return Front(self.name, self.config, tokenizer, self.context_size)


@dataclass(eq=False)
class Ticket:
    """A job for as long as the door holds it, across every replica that works on it."""

    job: Job
    vocabulary: str
    so_far: dict[int, Output] = field(default_factory=dict)  # by answer
    fingerprint: str | None = None  # of the replica that wrote those
    lost: list[str] = field(default_factory=list)  # replicas that died with it
    is_open: bool = True


@dataclass(frozen=True)
class Admission:
    """A replica's first reply to a ticket. Steps follow."""

    replica: str
    fingerprint: str


Reply = Admission | Step | MlcspecError


@dataclass(frozen=True)
class Report:
    id: str
    node: str
    pid: int
    running_requests: int
    stats: Stats
