"""Pure training functions: triple sampling, row-sparse pairwise training and the search for depths."""

from listrec_jax.training.depths import search_depths
from listrec_jax.training.pairwise import train_pairwise
from listrec_jax.training.pairwise_loop import (
    PairwiseLoss,
    PairwiseResult,
    RowSelector,
    count_steps_per_epoch,
)
from listrec_jax.training.sampling import Triples, TripleSampler, sample_triples

__all__ = [
    "PairwiseLoss",
    "PairwiseResult",
    "RowSelector",
    "TripleSampler",
    "Triples",
    "count_steps_per_epoch",
    "sample_triples",
    "search_depths",
    "train_pairwise",
]
