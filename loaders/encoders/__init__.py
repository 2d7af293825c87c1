"""Embedding models and rerankers: their families, and sentence-transformers' files."""
