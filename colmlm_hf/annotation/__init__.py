"""Finding the spans of plain text."""
