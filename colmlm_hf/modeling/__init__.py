"""The model, its keys and losses, and the ways to make, save and load one."""
