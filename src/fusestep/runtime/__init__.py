"""Runs programs over real tensors: checks, buckets, state, sparse rows and shards."""
