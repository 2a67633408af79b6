"""SWCA: a window's itemsets, estimated from a summary of each segment. See docs/internals/algorithms.md."""
