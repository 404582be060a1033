"""Places the words of list titles and descriptions in the space of the item features."""

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax._internal.arrays import normalize_vectors
from listrec_jax.data.interactions import Feedback
from listrec_jax.models.lire_plus.state import WordFeatures

TEXT_WEIGHT = 0.7  # The length of a word's vector, where the content of a list's items has length 1.
MAX_WORD_COUNT = 2**15  # The words that occur in the most lists are kept.


def compute_word_features(data: Feedback, item_content: np.ndarray) -> WordFeatures | None:
    """Returns the features of the lists' words, or None if no list has text.

    A word's vector points toward the mean of `item_content` [lists, rank] over the lists that use the word.
    These lists then have a common component, even if they share no item.
    """
    list_words = data.list_words[data.nonempty_lists]
    hashes, list_counts = np.unique(list_words.indices, return_counts=True)
    if not len(hashes):
        return None
    kept = np.sort(np.argsort(-list_counts, kind="stable")[:MAX_WORD_COUNT])
    hashes, list_counts = hashes[kept], list_counts[kept].astype(np.float32)
    # The mean of all lists is subtracted, since every frequent word would otherwise point toward it.
    mean_content = item_content.sum(axis=0) / len(data.nonempty_lists)
    sums = select_words(data.list_words, hashes).T @ item_content - np.outer(list_counts, mean_content)
    weights = np.log1p(len(data.nonempty_lists) / list_counts)
    return WordFeatures(hashes, TEXT_WEIGHT * normalize_vectors(sums), weights)


def select_words(list_words: csr_array, hashes: np.ndarray) -> csr_array:
    """Returns [lists, len(hashes)] ones: the columns `hashes`, which are sorted, of `list_words`."""
    known = csr.filter_entries(list_words, np.isin(list_words.indices, hashes))
    return csr.build_csr(csr.count_per_row(known), np.searchsorted(hashes, known.indices), len(hashes))


def compute_text_content(list_words: csr_array, words: WordFeatures) -> np.ndarray:
    """Returns [lists, rank]: the weighted mean of the vectors of each list's known words, or 0."""
    weights = csr.scale_entries(select_words(list_words, words.hashes), columns=words.weights)
    totals = weights.sum(axis=1).clip(min=csr.MIN_NORM)
    return csr.scale_entries(weights, rows=1 / totals) @ words.vectors
