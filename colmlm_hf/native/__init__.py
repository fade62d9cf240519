"""Serving with llama.cpp: the GGUF folder, its engine, and the model that decodes with it."""
