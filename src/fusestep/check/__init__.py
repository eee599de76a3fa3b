"""Holds the kernels of this machine against each rule's own `update` in float64."""
