"""The `colmlm` command."""
