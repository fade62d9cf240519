"""The Trainer, its collator, and the entry point of `training/pretrain.py`."""
