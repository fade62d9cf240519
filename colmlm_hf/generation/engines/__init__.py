"""Engines: the only code that runs the model during decoding, and the only code that touches its cache."""
