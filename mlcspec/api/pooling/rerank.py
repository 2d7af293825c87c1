"""POST /v1/rerank, as Jina's. Cohere's clients send the same."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt

from mlcspec.api.fields import Listed, Unsupported
from mlcspec.api.format import Json
from mlcspec.api.pooling.body import COUNTED, PoolingBody, called, usage
from mlcspec.engine.encoding.job import PoolingJob, ranked, rerank_job
from mlcspec.engine.preprocessor import Preprocessor
from mlcspec.errors import RequestError
from mlcspec.runtime.pooling import Floats

_MOST_REPEATED = 2**23  # characters of the query, over all of its pairs


def _text_of(document: Any) -> Any:
    return document.get("text", document) if isinstance(document, dict) else document


_Text = Annotated[str, BeforeValidator(_text_of)]


class RerankBody(PoolingBody):
    query: _Text
    documents: Annotated[Listed[_Text], COUNTED]
    top_n: Annotated[StrictInt, Field(ge=0), called("top_n", "top_k")] = 0  # 0: all, as in vLLM
    return_documents: bool = True
    instruction: str | None = None
    use_activation: Annotated[Literal[True], called("use_activation", "activation")] = True
    raw_scores: Unsupported = None
    max_tokens_per_query: Unsupported = None
    rank_fields: Unsupported = None

    def _job(self, model: Preprocessor) -> PoolingJob:
        repeated = (len(self.query) + len(self.instruction or "")) * len(self.documents)
        if repeated > _MOST_REPEATED:  # or a small request could take gigabytes to tokenize
            raise RequestError(
                f"The query is read with each document, which makes {repeated:,} characters, and "
                f"the most is {_MOST_REPEATED:,}. Shorten it, or send fewer documents at once.",
                "query",
            )
        return rerank_job(model, self.query, self.documents, self.instruction)

    def reply(self, model: Preprocessor, job: PoolingJob, results: Floats) -> Json:
        best = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": self.documents[index]}} if self.return_documents else {})
            for index, score in ranked(results)[: self.top_n or None]
        ]
        head = {"id": f"rerank-{secrets.token_hex(12)}", "object": "list", "model": model.name}
        return head | {"results": best, "usage": usage(job)}
