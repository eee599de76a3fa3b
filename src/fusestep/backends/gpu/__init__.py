"""The GPU back end: one Triton launch for each stage, over a table of addresses."""
