"""Computes the inputs of Lire+ that are not learned: item features and list statistics."""

from collections.abc import Iterable

import numpy as np
from scipy.sparse import csr_array, vstack

from listrec_jax._internal import csr
from listrec_jax._internal.arrays import normalize_vectors
from listrec_jax._internal.parallel import compute_row_blocks
from listrec_jax._internal.svd import multiply_sparse, whiten_vectors
from listrec_jax.data.features import AttributeEncoder
from listrec_jax.data.interactions import Feedback
from listrec_jax.errors import ListrecError
from listrec_jax.models import calibration
from listrec_jax.models.lire_plus import scoring, words
from listrec_jax.models.lire_plus.config import LirePlusConfig
from listrec_jax.models.lire_plus.state import LirePlusFeatures, ListInputs, WordFeatures
from listrec_jax.nn import ListSignal

MAX_SVD_USERS = 100_000
POWER_ITERATION_COUNT = 3
RESTART_NOISE = 0.05  # Lets an update fill the dimensions that were null in the previous features.
ALL_ROWS = slice(None)

type Rows = np.ndarray | slice


def compute_features(
    data: Feedback,
    config: LirePlusConfig,
    signals: Iterable[ListSignal],
    rng: np.random.Generator,
    previous: np.ndarray | None = None,
) -> LirePlusFeatures:
    """Returns the features of `data`. For `previous`, see `compute_item_features`."""
    statistics = _compute_content_statistics(data, data.list_items)[data.list_lengths > 0]
    item_features = compute_item_features(
        data, rng, rank=config.rank, use_text=config.text, previous=previous
    )
    word_features = None
    if config.text and data.list_words.nnz:
        word_features = words.compute_word_features(data, compute_list_content(data, item_features, None))
    encoder = AttributeEncoder.from_attributes(data.profiles.attributes)
    return LirePlusFeatures(
        item_features=item_features,
        words=word_features,
        has_uncovered_signals=bool(data.consumed.nnz),
        has_friends=data.profiles.friends is not None,
        attribute_encoder=encoder if encoder.feature_count else None,
        neighbors={signal.name: _find_neighbors(data, signal) for signal in signals},
        statistics_mean=statistics.mean(axis=0),
        statistics_std=np.maximum(statistics.std(axis=0), 0.1),
    )


def _find_neighbors(data: Feedback, signal: ListSignal) -> csr_array:
    neighbors = csr_array(signal.find_neighbors(data, signal.neighbor_count), dtype=np.float32)
    if (
        neighbors.shape != (data.list_count,) * 2
        or not (np.isfinite(neighbors.data) & (neighbors.data >= 0)).all()
    ):
        raise ListrecError(
            f"`find_neighbors` of the signal {signal.name!r} must return finite similarities of at least 0, "
            f"of shape {(data.list_count,) * 2}; got the shape {neighbors.shape}"
        )
    return neighbors


def compute_item_features(
    data: Feedback, rng: np.random.Generator, *, rank: int, use_text: bool, previous: np.ndarray | None = None
) -> np.ndarray:
    """Returns [items, rank], by randomized SVD of the lists, users and words that each item occurs with.

    Given the `previous` features, with zeros for new items, it continues their power iteration by one step
    and rotates the result onto them, so that projections that were trained on them remain valid.
    """
    consumers = np.flatnonzero(csr.count_per_row(data.consumed))
    sampled_consumers = np.sort(rng.permutation(consumers)[:MAX_SVD_USERS])
    relations = [data.list_items, data.consumed[sampled_consumers]]
    if use_text and data.corpus.has_text:
        relations.append(csr.to_binary(data.corpus.counts).T)
    contexts = vstack(relations, format="csr")
    context_scale = csr.compute_inverse_power(csr.count_per_row(contexts), 0.5)
    item_scale = csr.compute_inverse_power(csr.count_per_column(contexts), 0.25)
    contexts = csr.scale_entries(contexts, rows=context_scale, columns=item_scale)
    transposed = contexts.T.tocsr()

    basis = rng.standard_normal((contexts.shape[0], rank), np.float32)
    if previous is None:
        for _ in range(POWER_ITERATION_COUNT):
            basis = whiten_vectors(multiply_sparse(contexts, multiply_sparse(transposed, basis)))
    else:
        noise = basis * np.float32(RESTART_NOISE / np.sqrt(len(basis)))
        basis = whiten_vectors(multiply_sparse(contexts, previous / item_scale[:, None]) + noise)
    item_features = whiten_vectors(multiply_sparse(transposed, basis))
    item_features *= item_scale[:, None]
    if previous is None:
        return item_features
    left, _, right = np.linalg.svd(item_features.T @ previous)  # The orthogonal Procrustes problem.
    return item_features @ (left @ right)


def compute_content(items: csr_array, item_features: np.ndarray) -> np.ndarray:
    """Returns c, the normalized sum of the features of each row's `items`."""
    return normalize_vectors(items @ item_features)


def compute_list_content(
    data: Feedback, item_features: np.ndarray, word_features: WordFeatures | None, lists: Rows = ALL_ROWS
) -> np.ndarray:
    """Returns c of `lists`: the normalized sum of the content of its items and that of its text."""
    list_items = data.list_items[lists]
    list_words = None if word_features is None else data.list_words[lists]

    def compute_block(block: slice) -> np.ndarray:
        content = compute_content(list_items[block], item_features)
        if list_words is None or word_features is None:
            return content
        content += words.compute_text_content(list_words[block], word_features)
        return normalize_vectors(content)

    return compute_row_blocks(compute_block, (list_items.shape[0], item_features.shape[1]))


def compute_list_inputs(data: Feedback, features: LirePlusFeatures, lists: Rows = ALL_ROWS) -> ListInputs:
    """Returns the content vector and the statistics of `lists`."""
    content_statistics = _compute_content_statistics(data.trained, data.list_items[lists])
    standardized = (content_statistics - features.statistics_mean) / features.statistics_std
    standardized[data.list_lengths[lists] == 0] = 0  # A list with only text has average statistics.
    content_columns = np.column_stack([standardized, standardized[:, 0] ** 2 - 1])
    popularity = data.popularity[lists]
    statistics = np.zeros((len(popularity), scoring.LIST_STATISTIC_COUNT), np.float32)
    statistics[:, scoring.CONSTANT_COLUMN] = 1
    statistics[:, scoring.POPULARITY_COLUMN] = np.log1p(popularity) - 1
    statistics[:, scoring.FIRST_CONTENT_COLUMN : -scoring.CONTENT_COLUMN_COUNT] = content_columns
    # Training treats lists of average popularity as cold, but a list without followers is less popular.
    # An added list has had no exposure, so its lack of followers is no evidence against it.
    is_penalized = (popularity == 0) & ~data.is_added[lists]
    return ListInputs(
        content=compute_list_content(data, features.item_features, features.words, lists),
        statistics=statistics,
        is_cold=popularity == 0,
        offsets=-calibration.compute_cold_penalty(data) * is_penalized,
    )


def _compute_content_statistics(data: Feedback, list_items: csr_array) -> np.ndarray:
    """Returns [rows, 4]: the log length of each list, and three statistics of its items' popularity."""
    consumer_counts, list_counts = data.item_counts
    averaging = csr.divide_by_row_count(list_items)
    columns = [
        np.log1p(csr.count_per_row(list_items)),
        averaging @ np.log1p(consumer_counts),
        averaging @ np.log1p(list_counts),
        np.log1p(list_items @ consumer_counts),
    ]
    return np.column_stack(columns).astype(np.float32)
