"""Synthetic data with known causes: genre preferences, position effects and browsing depths.

Every item has a genre. A list changes genre at each browsing depth, and a user scores a list by the items
above their own depth, weighted by position. Sizes and popularity follow power laws.
"""

import dataclasses

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from listrec_jax._internal.resources import check_index_range, check_memory
from listrec_jax.data.dataset import Dataset
from listrec_jax.data.interactions import compute_dcg_weights
from listrec_jax.data.readers.layouts import from_frames
from listrec_jax.errors import ListrecError

GENRE_WORDS = {
    "Space": "comet orbit starship nebula planet rocket galaxy airlock",
    "Crime": "alibi witness detective verdict ransom suspect motive heist",
    "Fantasy": "dragon wizard sword prophecy goblin rune quest throne",
    "Romance": "wedding letter courtship waltz promise rose kiss vow",
    "History": "empire treaty siege dynasty crusade senate republic chronicle",
    "Cookery": "kitchen harvest bread spice supper orchard feast pantry",
    "Travel": "compass caravan passport railway summit desert atlas border",
    "Horror": "crypt phantom curse cellar vampire scream tomb nightmare",
    "Science": "atom theorem fossil genome prism telescope enzyme quantum",
    "Seafaring": "harbour anchor whale lighthouse tide mutiny sail reef",
    "Music": "sonata fiddle chorus opera rhythm ballad piano overture",
    "Nature": "meadow heron forest glacier badger river moss thicket",
}
TITLE_ADJECTIVES = (
    "Last",
    "Silent",
    "Hidden",
    "Broken",
    "Golden",
    "Distant",
    "Little",
    "Winter",
    "Lost",
    "Secret",
)
LIST_TITLE_SUFFIXES = (
    "favourites",
    "to start with",
    "classics",
    "for the holidays",
    "worth rereading",
    "discoveries",
)
GENRE_COUNT = len(GENRE_WORDS)
DEPTHS = np.array([5, 20, 80])
MAX_LIST_LENGTH = 4_775
OFF_GENRE_WEIGHT = 0.1  # about the fraction of sampled items that ignore the genre
SECOND_GENRE_PROBABILITY = 0.3
OFF_GENRE_FRIEND_WEIGHT = 0.01
SLOT_COUNT = 10


@dataclasses.dataclass(frozen=True, eq=False)
class SyntheticData:
    tables: dict[str, pd.DataFrame]
    depths: np.ndarray  # [users] browsing depths, in the order of the user ids

    def dataset(self) -> Dataset:
        dataset = from_frames(
            names=None,
            min_rating=None,
            user_attributes=("age", "club") if "users" in self.tables else (),
            context=("slot", "device") if "impressions" in self.tables else (),
            **self.tables,
        )
        return dataclasses.replace(dataset, is_synthetic=True)


def generate(
    *,
    users: int = 3_425,
    lists: int = 1_998,
    items: int = 105_030,
    list_length: float = 109.0,
    items_per_user: float = 60.0,
    lists_per_user: float = 16.0,
    friends_per_user: float = 0.0,
    impressions_per_user: float = 0.0,
    user_attributes: bool = False,
    seed: int = 0,
) -> SyntheticData:
    """Returns synthetic tables, by default with the dimensions of the thesis's Goodreads crawl.

    `list_length` and the counts per user are means, before repeated pairs are removed. Most friends have the
    user's first genre, which `user_attributes` reveal too: `club` mostly, and `age` in part. An impression of
    a list has a `slot` from 1 to 10, which adds −ln(slot) to a click's logit, and a `device` without effect.
    """
    for name, value, minimum in (
        ("users", users, 1),
        ("lists", lists, 1),
        ("items", items, 1),
        ("list_length", list_length, 1),
        ("items_per_user", items_per_user, 0),
        ("lists_per_user", lists_per_user, 0),
        ("friends_per_user", friends_per_user, 0),
        ("impressions_per_user", impressions_per_user, 0),
        ("seed", seed, 0),
    ):
        if not minimum <= value < np.inf:
            raise ListrecError(f"`{name}` of generated data must be finite and >= {minimum}, got {value}")
    pair_count = int(
        lists * list_length
        + users * (items_per_user + lists_per_user + friends_per_user + impressions_per_user)
    )
    check_index_range(pair_count, "generated pairs")
    check_memory(100 * pair_count, f"generating {pair_count:,} pairs")

    rng = np.random.default_rng(seed)
    item_genres = rng.integers(GENRE_COUNT, size=items)
    item_popularity = (rng.permutation(items) + 20.0) ** -1.0
    is_in_genre = item_genres == np.arange(GENRE_COUNT)[:, None]
    genre_weights = np.where(is_in_genre, 1, OFF_GENRE_WEIGHT / GENRE_COUNT)
    item_weights = item_popularity * genre_weights  # [genres, items]

    segment_genres = rng.integers(GENRE_COUNT, size=(lists, len(DEPTHS) + 1))
    entry_lists, entry_items = _sample_list_items(rng, segment_genres, item_weights, list_length)

    user_genres = rng.integers(GENRE_COUNT, size=(users, 2))
    depth_indices = rng.integers(len(DEPTHS), size=users)
    list_weights = _compute_list_weights(rng.pareto(2.0, lists) + 0.3, entry_lists, item_genres[entry_items])
    consumers, consumed_items = _sample_user_pairs(rng, items_per_user, item_weights, user_genres)
    weight_rows = depth_indices[:, None] * GENRE_COUNT + user_genres
    followers, followed_lists = _sample_user_pairs(rng, lists_per_user, list_weights, weight_rows)

    user_ids, list_ids, item_ids = _make_ids("u", users), _make_ids("l", lists), _make_ids("i", items)
    item_titles, item_texts = _sample_item_text(rng, item_genres)
    genre_names = np.array(list(GENRE_WORDS))
    list_titles = _join_words(genre_names[segment_genres[:, 0]], rng.choice(LIST_TITLE_SUFFIXES, lists))
    tables = {
        "list_items": {
            "list_id": list_ids.take(entry_lists),
            "item_id": item_ids.take(entry_items),
            "position": _compute_positions(entry_lists),
        },
        "user_items": {"user_id": user_ids.take(consumers), "item_id": item_ids.take(consumed_items)},
        "user_lists": {"user_id": user_ids.take(followers), "list_id": list_ids.take(followed_lists)},
        "items": {"item_id": item_ids, "title": item_titles, "text": item_texts},
        "lists": {"list_id": list_ids, "title": list_titles},
    }
    if friends_per_user:
        has_genre = user_genres[:, 0] == np.arange(GENRE_COUNT)[:, None]
        pairs = _sample_user_pairs(rng, friends_per_user, has_genre + OFF_GENRE_FRIEND_WEIGHT, user_genres)
        user_rows, friend_rows = (column[pairs[0] != pairs[1]] for column in pairs)
        tables["friends"] = {"user_id": user_ids.take(user_rows), "friend_id": user_ids.take(friend_rows)}
    if user_attributes:
        tables["users"] = {"user_id": user_ids} | _sample_user_attributes(rng, user_genres[:, 0])
    if impressions_per_user:
        viewers = np.repeat(np.arange(users), _sample_sizes(rng, users, impressions_per_user, 100 * lists))
        shown_lists = rng.integers(lists, size=len(viewers))
        is_match = (user_genres[viewers] == segment_genres[shown_lists, :1]).any(axis=1)
        ids = {"user_id": user_ids.take(viewers), "list_id": list_ids.take(shown_lists)}
        tables["impressions"] = ids | _sample_clicks(
            rng, 2 * is_match + rng.normal(-0.5, 0.5, lists)[shown_lists]
        )
    frames = {name: pa.table(columns).to_pandas() for name, columns in tables.items()}
    return SyntheticData({name: frame for name, frame in frames.items() if len(frame)}, DEPTHS[depth_indices])


def _sample_user_attributes(rng: np.random.Generator, genres: np.ndarray) -> dict[str, np.ndarray]:
    is_random = rng.random(len(genres)) < SECOND_GENRE_PROBABILITY
    clubs = np.where(is_random, rng.integers(GENRE_COUNT, size=len(genres)), genres)
    ages = rng.normal(22 + 4 * genres, 5).round().clip(min=13).astype(int)
    return {"age": ages, "club": np.array(list(GENRE_WORDS))[clubs]}


def _sample_clicks(rng: np.random.Generator, first_slot_logits: np.ndarray) -> dict[str, np.ndarray]:
    slots = rng.integers(1, SLOT_COUNT + 1, size=len(first_slot_logits))
    is_clicked = rng.logistic(size=len(slots)) < first_slot_logits - np.log(slots)
    return {"clicked": is_clicked, "slot": slots, "device": rng.choice(["desktop", "phone"], len(slots))}


def _sample_list_items(
    rng: np.random.Generator, segment_genres: np.ndarray, item_weights: np.ndarray, mean_length: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the list and item of each entry. A list has one genre in each segment between two depths."""
    list_count, item_count = len(segment_genres), item_weights.shape[1]
    lengths = _sample_sizes(rng, list_count, mean_length, min(MAX_LIST_LENGTH, item_count))
    lists = np.repeat(np.arange(list_count), lengths)
    segments = np.searchsorted(DEPTHS, _compute_positions(lists))
    return _deduplicate_pairs(lists, _sample_columns(rng, item_weights, segment_genres[lists, segments]))


def _compute_list_weights(
    list_popularity: np.ndarray, entry_lists: np.ndarray, entry_genres: np.ndarray
) -> np.ndarray:
    """Returns [depths × genres, lists]: the weight of each list for a user with that depth and genre."""
    list_count = len(list_popularity)
    positions = _compute_positions(entry_lists)
    cells = entry_genres * list_count + entry_lists
    weights = []
    for depth in DEPTHS:
        position_weights = compute_dcg_weights(positions) * (positions <= depth)
        totals = np.bincount(cells, position_weights, GENRE_COUNT * list_count).reshape(
            GENRE_COUNT, list_count
        )
        genre_fractions = totals / totals.sum(axis=0)
        weights.append(list_popularity * (genre_fractions**2 + 1e-3))
    return np.concatenate(weights)


def _sample_user_pairs(
    rng: np.random.Generator, mean_count: float, weights: np.ndarray, user_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns users and columns of `weights`. `user_rows` is [users, 2]: the rows of each user's genres."""
    user_count = len(user_rows)
    users = np.repeat(np.arange(user_count), _sample_sizes(rng, user_count, mean_count, weights.shape[1]))
    uses_second_genre = rng.random(len(users)) < SECOND_GENRE_PROBABILITY
    rows = user_rows[users, uses_second_genre.astype(int)]
    return _deduplicate_pairs(users, _sample_columns(rng, weights, rows))


def _sample_item_text(rng: np.random.Generator, item_genres: np.ndarray) -> tuple[pa.Array, pa.Array]:
    """Returns the titles and the texts."""
    item_count = len(item_genres)
    genre_words = np.array([words.split() for words in GENRE_WORDS.values()])
    adjectives = rng.choice(TITLE_ADJECTIVES, item_count)
    title_nouns, *text_nouns = (
        genre_words[item_genres, rng.integers(genre_words.shape[1], size=item_count)] for _ in range(6)
    )
    return pc.utf8_title(_join_words("The", adjectives, title_nouns)), _join_words("A story of", *text_nouns)


def _sample_sizes(rng: np.random.Generator, count: int, mean: float, maximum: int) -> np.ndarray:
    """Returns integers with a power-law tail and approximately the given mean."""
    sizes = rng.pareto(1.8, count) + 0.25
    for _ in range(5):  # Clipping lowers the mean, so rescale repeatedly.
        sizes = np.minimum(sizes * mean / max(sizes.mean(), 1e-9), maximum)
    return np.maximum(sizes.round(), mean > 0).astype(int)


def _sample_columns(rng: np.random.Generator, weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns one column for each element of `rows`, sampled in proportion to that row of `weights`."""
    columns = np.zeros(len(rows), np.int32)
    for row, row_weights in enumerate(weights):
        indices = np.flatnonzero(rows == row)
        columns[indices] = rng.choice(len(row_weights), len(indices), p=row_weights / row_weights.sum())
    return columns


def _compute_positions(sorted_lists: np.ndarray) -> np.ndarray:
    """Returns each entry's position in its list, from 1."""
    return np.arange(len(sorted_lists)) - np.searchsorted(sorted_lists, sorted_lists) + 1


def _deduplicate_pairs(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Keeps the first occurrence of each pair, in the original order."""
    first_indices = np.sort(np.unique(rows << 32 | columns, return_index=True)[1])
    return rows[first_indices], columns[first_indices]


def _make_ids(prefix: str, count: int) -> pa.Array:
    """Pads the numbers with zeros, so that sorted order is numeric order."""
    return pa.array([f"{prefix}{number:0{len(str(count))}}" for number in range(count)])


def _join_words(*words: str | np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(*words, " ")
