"""Writing to a knowledge base: reading files, computing keys, editing."""
