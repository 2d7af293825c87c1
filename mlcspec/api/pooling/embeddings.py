"""POST /v1/embeddings, as OpenAI's."""

from base64 import b64encode
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, StrictInt
from pydantic_core import to_json

from mlcspec.api.format import Json
from mlcspec.api.pooling.body import COUNTED, PoolingBody, usage
from mlcspec.engine.encoding.job import PoolingJob, as_inputs, embedding_job
from mlcspec.engine.preprocessor import Preprocessor
from mlcspec.runtime.pooling import Floats

# Voyage's, NVIDIA's and Cohere's words for the two usual prompts.
_InputType = Literal["query", "search_query", "document", "passage", "search_document"]


class EmbeddingsBody(PoolingBody):
    input: Annotated[list[Any], BeforeValidator(as_inputs), COUNTED]
    dimensions: StrictInt | None = None
    encoding_format: Literal["float", "base64"] = Field(
        "float", validation_alias=AliasChoices("encoding_format", "embedding_type")
    )
    prompt_name: str | None = None
    input_type: _InputType | None = None
    user: Any = None  # OpenAI's clients send it

    def _job(self, model: Preprocessor) -> PoolingJob:
        usual = self.input_type and ("query" if self.input_type.endswith("query") else "document")
        name = self.prompt_name or usual
        return embedding_job(model, self.input, name, dimensions=self.dimensions)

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
