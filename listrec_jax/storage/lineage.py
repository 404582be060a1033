"""What a run records about the past, beyond its own training data."""

import dataclasses
import hashlib
from collections.abc import Iterable

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.dataset import Vocabulary

NO_HASHES = np.zeros(0, np.uint64)
_USER_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Odd, and makes the hash of a pair asymmetric.


@dataclasses.dataclass(frozen=True, eq=False)
class Lineage:
    """Arrays of 64-bit hashes, so that the id of a deleted user is not passed from run to run.

    A past pair has influenced the model but is not in its training data: an earlier run trained on it and
    it was then deleted, or it was used for validation and there was no refit.
    """

    past_follows: np.ndarray = dataclasses.field(default_factory=NO_HASHES.copy)  # (user, list) pairs
    past_consumed: np.ndarray = dataclasses.field(default_factory=NO_HASHES.copy)  # (user, item) pairs


def hash_ids(ids: Iterable[str]) -> np.ndarray:
    """Returns the uint64 hash of each id."""
    digests = b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in ids)
    return np.frombuffer(digests, "<u8")


def hash_indices(vocabulary: Vocabulary, indices: np.ndarray) -> np.ndarray:
    """Returns the hash of the id at each of `indices`."""
    distinct_indices, inverse = np.unique(indices, return_inverse=True)
    return hash_ids(vocabulary.ids.take(distinct_indices).to_pylist())[inverse]


def hash_pairs(users: Vocabulary, targets: Vocabulary, pairs: csr_array) -> np.ndarray:
    """Returns the hash of each entry of `pairs` [users, targets]."""
    return combine_hashes(
        hash_indices(users, csr.get_entry_rows(pairs)), hash_indices(targets, pairs.indices)
    )


def combine_hashes(user_hashes: np.ndarray, target_hashes: np.ndarray) -> np.ndarray:
    return user_hashes * _USER_HASH_MULTIPLIER + target_hashes
