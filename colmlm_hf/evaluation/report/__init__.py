"""`colmlm report`: the paper's tables and figures from runs. Start at `page.py`."""
