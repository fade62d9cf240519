"""The paper's measurements. Start at `tasks.py`."""
