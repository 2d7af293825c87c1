"""Embedding and reranking: jobs, and the loop that runs them on an encoder."""
