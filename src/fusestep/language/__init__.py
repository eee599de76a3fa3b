"""The rule language: fields, state markers, symbolic values and the graph that they build."""
