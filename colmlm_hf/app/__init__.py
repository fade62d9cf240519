"""The page of `colmlm app` and of the Space."""

from colmlm_hf.app.page import launch

__all__ = ["launch"]
