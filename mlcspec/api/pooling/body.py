"""What the requests that embed and rerank share."""

import asyncio
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, Field, StrictInt

from mlcspec.api.fields import ModelRequest, Unsupported
from mlcspec.api.format import Json, as_json
from mlcspec.engine.core import EngineCore
from mlcspec.engine.encoding.job import PoolingJob
from mlcspec.engine.preprocessor import Preprocessor
from mlcspec.errors import ContextLengthError, RequestError
from mlcspec.runtime.pooling import Floats

MOST_INPUTS = 2048  # as at OpenAI


def _counted(inputs: list[Any]) -> list[Any]:
    if not 0 < len(inputs) <= MOST_INPUTS:
        raise ValueError(f"this has {len(inputs)} entries, but takes from 1 to {MOST_INPUTS}")
    return inputs


COUNTED = AfterValidator(_counted)


def called(*names: str) -> Any:
    """For a field that other servers have under other names."""
    return Field(validation_alias=AliasChoices(*names))


class PoolingBody(ModelRequest):
    # As in Ollama, false refuses what would be cut.
    truncate: Annotated[bool, called("truncate", "truncation")] = True
    truncate_prompt_tokens: StrictInt = -1  # vLLM's; -1 is the model's own length
    max_tokens_per_doc: StrictInt = -1  # Cohere's
    truncation_side: Unsupported = None
    add_special_tokens: Literal[True] = True
    late_chunking: Unsupported = None

    def job(self, model: Preprocessor) -> PoolingJob:
        """Tokenizes, which may be slow."""
        for name in ("truncate_prompt_tokens", "max_tokens_per_doc"):
            if 0 < getattr(self, name) < model.context_size:
                raise RequestError(
                    f"{name} cannot be less than the {model.context_size} tokens at which this "
                    "model cuts. Leave it out, or start with a lower context_window_size.",
                    name,
                )
        job = self._job(model)
        if job.truncated and not self.truncate:
            raise ContextLengthError(
                f"{job.truncated} of the inputs have more than the model's {model.context_size} "
                "tokens. Shorten them, or leave truncate out to have them cut.",
                "truncate",
            )
        return job

    def _job(self, model: Preprocessor) -> PoolingJob:
        raise NotImplementedError

    def reply(self, model: Preprocessor, job: PoolingJob, results: Floats) -> Json:
        raise NotImplementedError

    def encoded(self, reply: Json) -> bytes:
        return as_json(reply)


async def pool(core: EngineCore, job: PoolingJob) -> Floats:
    """A row for each input. Cancelling this ends the work."""
    return await asyncio.wrap_future(core.pool(job))


def usage(job: PoolingJob) -> Json:
    """It counts the tokens that the model read, and says so if there were more."""
    counts = dict.fromkeys(("prompt_tokens", "total_tokens"), job.prompt_tokens)
    return counts | ({"truncated_inputs": job.truncated} if job.truncated else {})
