"""Takes a step: plans it, guards it, and lists the calls that make it."""
