"""Topic vectors for items, from LDA over their words."""

import functools
import warnings

import numpy as np

from listrec_jax._internal import csr
from listrec_jax._internal.resources import get_cpu_count
from listrec_jax.data.text import Corpus

GIBBS_ITERATIONS = 100
_MAX_WORKER_COUNT = 8
_DOCUMENTS_PER_WORKER = 1000


@functools.lru_cache(maxsize=2)  # A run requests the same topics for its metrics and for its refit.
def compute_item_topics(corpus: Corpus, topic_count: int, seed: int) -> np.ndarray:
    """Returns [items, topics] fractions: zeros for an item without words, and no columns if none has any."""
    if not topic_count or not corpus.has_text:
        return np.zeros((len(corpus.texts), 0), np.float32)
    import tomotopy

    counts = corpus.counts
    model = tomotopy.LDAModel(k=topic_count, alpha=1 / topic_count, seed=seed)
    tokens = np.arange(counts.shape[1]).astype(str).astype(object)
    items_with_text = np.flatnonzero(csr.count_per_row(counts))
    for item in items_with_text.tolist():
        words, word_counts = csr.get_row(counts, item)
        model.add_doc(tokens[np.repeat(words, word_counts.astype(int))].tolist())
    # PARTITION is deterministic for a given worker count, although tomotopy warns whenever that is above 1.
    worker_count = min(get_cpu_count(), _MAX_WORKER_COUNT, 1 + len(items_with_text) // _DOCUMENTS_PER_WORKER)
    with warnings.catch_warnings(action="ignore"):
        model.train(GIBBS_ITERATIONS, workers=worker_count, parallel=tomotopy.ParallelScheme.PARTITION)
    item_topics = np.zeros((counts.shape[0], topic_count), np.float32)
    item_topics[items_with_text] = [document.get_topic_dist() for document in model.docs]
    return item_topics
