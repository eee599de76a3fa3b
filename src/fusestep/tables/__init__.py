"""Embedding tables: fused lookups, sharding, and the gradients that stand for their rows."""
