"""What the router and a replica send each other."""

from dataclasses import dataclass, field
from typing import Any

from mlcspec.api.job import Job, Step
from mlcspec.artifact.config import ChatConfig
from mlcspec.engine.encoding.job import PoolingJob
from mlcspec.engine.preprocessor import Preprocessor
from mlcspec.engine.types import Output
from mlcspec.errors import MlcspecError
from mlcspec.host.files import short_digest
from mlcspec.runtime.pooling import Floats
from mlcspec.server.catalog import Entry
from mlcspec.server.totals import ModelStatus
from mlcspec.text.prompts.chat_tokenizer import ChatTokenizer
from mlcspec.text.tokenizer.files import TokenizerFiles
from mlcspec.vision.access import MediaAccess
from mlcspec.vision.tokens import ImageSpan


@dataclass(frozen=True)
class ReplicaSettings:
    """Every replica has all of the models, and loads each on first use."""

    entries: list[Entry]
    most_bytes: int | None
    log_level: str
    log_format: str


@dataclass(frozen=True)
class ModelInfo:
    """All that the router needs of a model, so that it needs none of its files."""

    name: str
    config: ChatConfig
    files: TokenizerFiles
    conv_template: str | None
    context_size: int
    media: MediaAccess  # the router reads a request's images, and replicas get their files
    facts: dict[str, Any]  # for the log

    @property
    def vocabulary(self) -> str:
        return short_digest(sorted(self.files.contents.items()))

    def preprocessor(self) -> Preprocessor:
        tokenizer = ChatTokenizer(self.files, self.config, self.conv_template)
        return Preprocessor(self.name, self.config, tokenizer, self.context_size, self.media)


@dataclass(frozen=True)
class Admission:
    """A replica's first reply to a request. Steps follow, or a pooling job's results."""

    replica: str
    fingerprint: str
    context_size: int  # follows free memory, so it may differ under one fingerprint


@dataclass(eq=False)
class RoutedRequest:
    """A job for as long as the router holds it, across every replica that works on it."""

    model: str
    job: Job | PoolingJob
    vocabulary: str
    gap_s: float = 0.0  # the least time between an answer's steps
    images: tuple[ImageSpan, ...] = ()  # where its prompt has the job's pictures
    so_far: dict[int, Output] = field(default_factory=dict)  # by answer
    writer: Admission | None = None  # of the replica that began those
    lost: list[str | None] = field(default_factory=list)  # replicas that died with it, if known
    is_open: bool = True

    @property
    def answers(self) -> int:
        return self.job.answers if isinstance(self.job, Job) else 1

    def start_over(self) -> None:
        """Only before the client has seen any of an unfinished answer."""
        self.so_far = {i: output for i, output in self.so_far.items() if output.finish_reason}
        self.writer = None


ReplicaMessage = Admission | Step | Floats | MlcspecError


@dataclass(frozen=True)
class ReplicaStatus:
    id: str
    node: str
    pid: int
    running_requests: int
    models: dict[str, ModelStatus]
