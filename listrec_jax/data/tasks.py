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
    prediction: str | None = None  # If models predict a pair's value, the column that `predict` returns.
    prediction_metrics: tuple[str, ...] = ()
    repeats_pairs: bool = False  # Whether each row is a separate observation, even of the same pair.
    baseline: str = "popularity"  # What the metrics are shown beside.
    default_metric: str = "ndcg@20"

    # What `explain` calls a term whose name has the words of recommend_lists.
    term_labels: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy or a pickle refers to the constant, so that tasks can be compared by identity."""
        return find_task, (self.name, self.target)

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
    prediction="rating", prediction_metrics=("rmse", "mae"), baseline="biases", default_metric="rmse",
)  # fmt: skip
PREDICT_CLICKS = Task(
    "predict_clicks", "user", "item", "list", "impressions", "user_lists", "impressions",
    prediction="probability", prediction_metrics=("log_loss", "auc"), repeats_pairs=True,
    baseline="biases", default_metric="log_loss",
)  # fmt: skip
PREDICT_LIST_CLICKS = dataclasses.replace(
    PREDICT_CLICKS, target="list", feature="item", feature_table="user_items"
)

RANKING_TASKS = RECOMMEND_LISTS, RECOMMEND_ITEMS, COMPLETE_LISTS
CLICK_TASKS = PREDICT_CLICKS, PREDICT_LIST_CLICKS  # The table `impressions` decides between them.
TASKS = {task.name: task for task in (*RANKING_TASKS, PREDICT_RATINGS, PREDICT_CLICKS)}


def find_task(name: str, target: str | None = None) -> Task:
    """Returns the task `name`, in its form for `target` if it has several."""
    return next((task for task in CLICK_TASKS if (task.name, task.target) == (name, target)), TASKS[name])
