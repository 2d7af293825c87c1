"""POST /v1/rerank, as Jina's. Cohere's clients send the same."""

import secrets
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictInt

from mlcspec.api.fields import Listed, Unsupported
from mlcspec.api.format import Json
from mlcspec.api.pooling.body import COUNTED, PoolingBody, usage
from mlcspec.engine.encoding.job import PoolingJob, ranked, rerank_job
from mlcspec.engine.preprocessor import Preprocessor
from mlcspec.runtime.pooling import Floats


def _text_of(document: Any) -> Any:
    return document.get("text", document) if isinstance(document, dict) else document


_Text = Annotated[str, BeforeValidator(_text_of)]


class RerankBody(PoolingBody):
    query: _Text
    documents: Annotated[Listed[_Text], COUNTED]
    top_n: Annotated[StrictInt, Field(ge=0)] = 0  # as in vLLM, 0 asks for all
    return_documents: bool = True
    instruction: str | None = None
    max_tokens_per_doc: Unsupported = None
    rank_fields: Unsupported = None

    def _job(self, model: Preprocessor) -> PoolingJob:
        return rerank_job(model, self.query, self.documents, self.instruction)

    def reply(self, model: Preprocessor, job: PoolingJob, results: Floats) -> Json:
        best = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": self.documents[index]}} if self.return_documents else {})
            for index, score in ranked(results)[: self.top_n or None]
        ]
        head = {"id": f"rerank-{secrets.token_hex(12)}", "object": "list", "model": model.name}
        return head | {"results": best, "usage": usage(job)}
