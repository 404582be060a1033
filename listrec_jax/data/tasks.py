"""The tasks, and the names that each gives to the three roles of the data.

Models, training and retrieval know one task: they rank "lists" for "users", and describe both by "items".
`task_mapping` puts the tables of any other task into these roles.
"""

import dataclasses
from collections.abc import Mapping
from typing import Literal

type Kind = Literal["user", "list", "item"]


@dataclasses.dataclass(frozen=True)
class Task:
    """The roles that a value of `config.task` gives to the users, lists and items."""

    name: str
    query: Kind  # What has the role of a user.
    target: Kind  # What has the role of a list.
    feature: Kind  # What a request gives in the role of items.
    pair_table: str  # The table that has the role of user_lists.
    feature_table: str  # The table that has the role of user_items.
    pairs: str  # What messages call the rows of `pair_table`.
    predefined_split: str = "the split that came with the data"
    has_positions: bool = False  # Whether a pair's value is its position in the history.
    has_ratings: bool = False  # Whether it is a rating, which models predict.
    baseline: str = "popularity"  # What the metrics are shown beside.
    default_metric: str = "ndcg@20"

    # What `explain` calls a term whose name has the words of recommend_lists.
    term_labels: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)

    def __reduce__(self) -> str:
        """A copy or a pickle refers to the constant, so that tasks can be compared by identity."""
        return self.name.upper()

    @property
    def query_column(self) -> str:
        return f"{self.query}_id"

    @property
    def target_column(self) -> str:
        return f"{self.target}_id"


_ITEM_TERM_LABELS = {
    "the list itself": "the item itself",
    "the list's bias": "the item's bias",
    "overlap with followed lists": "lists shared with the history's items",
    "its followers": "its users",
}

RECOMMEND_LISTS = Task("recommend_lists", "user", "list", "item", "user_lists", "user_items", "follows")
RECOMMEND_ITEMS = Task(
    "recommend_items", "user", "item", "list", "user_items", "user_lists", "consumed items",
    term_labels=_ITEM_TERM_LABELS,
)  # fmt: skip
COMPLETE_LISTS = Task(
    "complete_lists", "list", "item", "list", "list_items", "lists", "list items",
    predefined_split="each list's last item for test, and the one before it for validation",
    has_positions=True,
    term_labels=_ITEM_TERM_LABELS | {"its followers": "its lists"},
)  # fmt: skip
PREDICT_RATINGS = Task(
    "predict_ratings", "user", "item", "list", "user_items", "user_lists", "ratings",
    has_ratings=True, baseline="biases", default_metric="rmse",
)  # fmt: skip

RANKING_TASKS = RECOMMEND_LISTS, RECOMMEND_ITEMS, COMPLETE_LISTS
TASKS = {task.name: task for task in (*RANKING_TASKS, PREDICT_RATINGS)}
