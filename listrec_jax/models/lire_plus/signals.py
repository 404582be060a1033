"""The signals of Lire+. Nothing else names one."""

import weakref

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Feedback
from listrec_jax.models.lire_plus.config import LirePlusConfig
from listrec_jax.nn import FriendSignal, ItemSignal, ListSignal, Transform

MAX_LISTS_PER_ITEM = 2_000  # The overlap ignores an item in more lists; its cost is quadratic in this.
FOLLOWER_SHRINKAGE = 3  # Added to each follower count, so that one shared follower gives a low similarity.


def declare_signals(config: LirePlusConfig) -> tuple[ItemSignal | ListSignal | FriendSignal, ...]:
    """Returns the signals that `config` enables."""
    item_signals = [ItemSignal(compute_item_rarity), ItemSignal(weight_items_equally, is_uncovered_only=True)]
    list_signals = [
        ListSignal(
            "overlap",
            find_overlap_neighbors,
            config.overlaps,
            (Transform(scale=5, power=1), Transform(scale=30, power=4)),
            label="overlap with followed lists",
            update_neighbors=update_overlap_neighbors,
        ),
        ListSignal(
            "cofollows",
            find_cofollow_neighbors,
            config.cofollows,
            (Transform(scale=5, power=1), Transform(scale=25, power=2)),
            label="its followers",
            compute_follower_scale=compute_follower_scale,
        ),
    ]
    friend_signals = [FriendSignal(scale=20, power=1), FriendSignal(scale=1, power=0)]
    return (
        *(item_signals if config.item_signal else ()),
        *(signal for signal in list_signals if signal.neighbor_count),
        *(friend_signals if config.friend_signal else ()),
    )


def compute_item_rarity(data: Feedback) -> np.ndarray:
    return 4 * csr.compute_inverse_power(csr.count_per_row(data.item_lists), 0.5)


def weight_items_equally(data: Feedback) -> np.ndarray:
    return np.ones(data.item_count)


def compute_follower_scale(data: Feedback) -> np.ndarray:
    """Returns the factor of each list in the cosine similarity by followers."""
    return csr.compute_inverse_power(csr.count_per_column(data.follows) + FOLLOWER_SHRINKAGE, 0.5)


def find_cofollow_neighbors(data: Feedback, count: int) -> csr_array:
    """Returns [lists, lists]: the `count` highest cosine similarities by followers."""
    followers = csr.scale_entries(data.follows.T.tocsr(), rows=compute_follower_scale(data))
    return csr.find_top_products(followers, followers, count, np.arange(data.list_count))


class _OverlapIndex:
    """The trained lists as unit vectors of IDF-weighted items, without the commonest items."""

    def __init__(self, list_items: csr_array) -> None:
        self._idf = csr.compute_idf(list_items)
        self._is_informative = csr.count_per_column(list_items) <= MAX_LISTS_PER_ITEM
        self.vectors = self.weight_items(list_items).tocsc()

    def weight_items(self, list_items: csr_array) -> csr_array:
        vectors = csr.normalize_rows(csr.scale_entries(list_items, columns=self._idf))
        return csr.filter_entries(vectors, self._is_informative[vectors.indices])


_overlap_indexes = weakref.WeakKeyDictionary[Feedback, _OverlapIndex]()  # Every edit searches the same one.


def find_overlap_neighbors(data: Feedback, count: int, lists: np.ndarray | None = None) -> csr_array:
    """Returns [len(lists), trained lists]: the `count` highest cosine similarities of IDF-weighted items."""
    index = _overlap_indexes.get(data.trained) or _OverlapIndex(data.trained.list_items)
    if data.unedited:
        _overlap_indexes[data.trained] = index
    lists = np.arange(data.list_count) if lists is None else lists
    return csr.find_top_products(index.weight_items(data.list_items[lists]), index.vectors, count, lists)


def update_overlap_neighbors(data: Feedback, overlaps: csr_array, lists: np.ndarray, count: int) -> csr_array:
    """Returns `overlaps` after the items of `lists` have changed.

    An edited list finds its neighbors among the lists as they were trained, and becomes their neighbor in
    turn. Of two edited trained lists, each keeps the similarity that it has found itself.
    """
    list_count, is_added = data.list_count, data.is_added
    is_changed = np.isin(np.arange(list_count), lists)
    has_own_row = np.isin(np.arange(list_count), list(data.rewritten_lists)) | is_changed

    def find_reverse_entries(matrix: csr_array) -> np.ndarray:
        """Returns [entries] whether each follows from the row of its column, which is one of `lists`."""
        is_own = csr.repeat_per_entry(matrix, has_own_row | is_added) & ~is_added[matrix.indices]
        return is_changed[matrix.indices] & ~is_own

    is_new = lists >= overlaps.shape[0]
    overlaps = csr.resize_csr(overlaps, list_count, list_count)
    if not is_new.all():
        overlaps = csr.filter_entries(overlaps, ~find_reverse_entries(overlaps))
    neighbors = csr.resize_csr(find_overlap_neighbors(data, count, lists), len(lists), list_count)
    old_rows = overlaps[lists]
    new_rows = csr.concatenate_rows(neighbors, csr.filter_entries(old_rows, is_added[old_rows.indices]))
    reverse = csr.replace_rows(csr.make_empty(list_count, list_count), lists, neighbors).T.tocsr()
    reverse = csr.filter_entries(reverse, find_reverse_entries(reverse))
    return csr.concatenate_rows(csr.replace_rows(overlaps, lists, new_rows), reverse)
