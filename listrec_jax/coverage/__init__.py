"""Selects lists as a set: the credit rules, the greedy kernel, pruning, relevance and reranking."""

from listrec_jax.coverage.greedy import select_lists

__all__ = ["select_lists"]
