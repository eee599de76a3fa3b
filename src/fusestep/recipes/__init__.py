"""Optimizers and groups that are put together from a model's structure."""
