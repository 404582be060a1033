"""Selects lists as a set: the credit rules, the greedy kernel, pruning, relevance and reranking."""

from listrec_jax.coverage.greedy import select_lists
from listrec_jax.coverage.utility import Selection

__all__ = ["Selection", "select_lists"]
