"""Runs programs on tensors and floats: a plan, its schedule, and the runner of that."""
