"""Writes and reads `state_dict`s. docs/checkpoints.md describes the format."""
