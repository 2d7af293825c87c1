"""POST /v1/embeddings, as OpenAI's."""

from base64 import b64encode
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, StrictInt
from pydantic_core import to_json

from mlcspec.api.fields import unsupported
from mlcspec.api.format import Json
from mlcspec.api.pooling.body import COUNTED, PoolingBody, called, usage
from mlcspec.engine.encoding.job import PoolingJob, as_inputs, embedding_job
from mlcspec.engine.preprocessor import Preprocessor
from mlcspec.runtime.pooling import Floats

# Voyage's, NVIDIA's, Cohere's and Jina's words for the two usual prompts.
_InputType = Literal[
    "query",
    "search_query",
    "retrieval.query",
    "document",
    "passage",
    "search_document",
    "retrieval.passage",
]
_Encoding = Literal["float", "base64"]


class EmbeddingsBody(PoolingBody):
    input: Annotated[list[Any], BeforeValidator(as_inputs), COUNTED]
    dimensions: Annotated[StrictInt | None, called("dimensions", "output_dimension")] = None
    normalize: Annotated[bool | None, called("normalize", "normalized", "use_activation")] = None
    encoding_format: Annotated[_Encoding, called("encoding_format", "embedding_type")] = "float"
    embed_dtype: Annotated[None, unsupported("float32")] = None
    output_dtype: Annotated[None, unsupported("float")] = None
    endianness: Annotated[None, unsupported("little", "native")] = None
    prompt: Annotated[str | None, called("prompt", "instruction")] = None
    prompt_name: str | None = None
    input_type: Annotated[_InputType | None, called("input_type", "task")] = None
    user: Any = None  # OpenAI's clients send it

    def _job(self, model: Preprocessor) -> PoolingJob:
        usual = self.input_type and ("query" if self.input_type.endswith("query") else "document")
        job = embedding_job(
            model, self.input, self.prompt_name or usual, self.prompt, self.dimensions
        )
        return job if self.normalize is None else replace(job, normalize=self.normalize)

    def reply(self, model: Preprocessor, job: PoolingJob, results: Floats) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._written(vector)}
            for index, vector in enumerate(results)
        ]
        return {"object": "list", "data": data, "model": model.name, "usage": usage(job)}

    def encoded(self, reply: Json) -> bytes:
        """Python's own JSON takes ten times as long over floats, and no engine runs meanwhile."""
        return to_json(reply)

    def _written(self, vector: Floats) -> Any:
        if self.encoding_format == "base64":
            return b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()
