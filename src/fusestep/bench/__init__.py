"""The benchmark: checks each contender, times them in turns, and compares with the targets."""
