"""Each route's body, by its path."""

from mlcspec.api.pooling.body import PoolingBody
from mlcspec.api.pooling.embeddings import EmbeddingsBody
from mlcspec.api.pooling.rerank import RerankBody

ROUTES: dict[str, type[PoolingBody]] = {
    "/v1/embeddings": EmbeddingsBody,
    "/v1/rerank": RerankBody,
    "/v2/rerank": RerankBody,  # Cohere's
    "/rerank": RerankBody,  # llama.cpp and vLLM answer here too
}
