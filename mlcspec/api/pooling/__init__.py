"""The routes that embed and rerank."""
