"""The knowledge base on disk and its search. Knows vectors, not models."""
