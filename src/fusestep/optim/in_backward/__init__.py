"""`step_in_backward`: the checks on entry, and the block itself."""
