"""Documents, facts, and their encoding as tokens with blocks."""
