"""The CP-tree (estDec+) and its unmerged form (estDec). docs/internals/algorithms.md describes the method."""
