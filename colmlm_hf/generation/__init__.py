"""Decoding with lookups: rows, an engine and a method."""
