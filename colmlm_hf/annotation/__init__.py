"""Finding the facts of plain text: their spans, and their questions."""
