"""Labelling documents with a strong model behind an OpenAI-compatible endpoint."""
