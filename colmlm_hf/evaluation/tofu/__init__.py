"""TOFU's forget 5% (the paper's section 4.4 and appendix A.7). Start at `task.py`."""
