"""The metrics that users register, and what tables need to know about any metric."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Feedback
from listrec_jax.errors import ListrecError
from listrec_jax.retrieval.scores import PADDING_INDEX

type MetricFunction = Callable[[np.ndarray, np.ndarray, Feedback], float]

ACCURACY_METRICS = ("recall", "ndcg", "precision", "mrr", "map", "hit_rate")
SET_METRICS = ("jaccard", "nested_jaccard", "topic_cosine", "graded_ndcg")
ERROR_METRICS = ("rmse", "mae", "log_loss")
_BUILT_IN_METRICS = (*ACCURACY_METRICS, *SET_METRICS, *ERROR_METRICS, "auc", "coverage", "mean_popularity")
_ACRONYMS = ("auc", "ndcg", "mrr", "map", "rmse", "mae")


class CustomMetric(NamedTuple):
    function: MetricFunction
    lower_is_better: bool


CUSTOM_METRICS: dict[str, CustomMetric] = {}


def register_metric[Function: MetricFunction](
    function: Function, *, name: str | None = None, lower_is_better: bool = False
) -> Function:
    """Adds a metric of one user's ranking to every later evaluation, as `name@k`. It works as a decorator.

    Args:
        function: `(recommended, held_out, data) -> number`. `recommended` has the indices of the user's top k
            lists in rank order, and is shorter if fewer are eligible. `held_out` has the indices of the lists
            to find. `data` is the training data, with `popularity`, `list_lengths` and the SciPy matrices
            `follows` and `list_items`. NaN leaves the user out of the mean.
        name: letters, digits and underscores. The default is the name of `function`.
        lower_is_better: the direction for `eval.select`, and for the best value of a table.
    """
    name = getattr(function, "__name__", "") if name is None else name
    if not (callable(function) and re.fullmatch(r"\w+", name)):
        raise ListrecError(f"a metric needs a function and a `name` such as novelty, got the name {name!r}")
    if name in _BUILT_IN_METRICS:
        raise ListrecError(f"the name {name!r} belongs to a built-in metric; choose another")
    CUSTOM_METRICS[name] = CustomMetric(function, lower_is_better)
    return function


def compute_custom_metrics(
    ranked: np.ndarray, ground_truth: csr_array, data: Feedback
) -> dict[str, np.ndarray]:
    """Returns each registered metric for each row of `ranked`. The functions get copies of the indices."""

    def compute_value(name: str, row: int) -> float:
        recommended, held_out = ranked[row][ranked[row] != PADDING_INDEX], csr.get_row(ground_truth, row)[0]
        try:
            value = float(CUSTOM_METRICS[name].function(recommended, held_out.copy(), data))
        except Exception as error:  # The function is the user's code, so it can raise anything.
            raise ListrecError(f"the metric {name} must return one number, but raised {error!r}") from error
        if np.isinf(value):
            raise ListrecError(f"the metric {name} must return a finite number or NaN, got {value}")
        return value

    return {
        name: np.array([compute_value(name, row) for row in range(len(ranked))]) for name in CUSTOM_METRICS
    }


def get_base_name(metric_name: str) -> str:
    """Returns `metric_name` without its cutoff."""
    return metric_name.partition("@")[0]


def is_lower_better(metric_name: str) -> bool:
    name = get_base_name(metric_name)
    return name in ERROR_METRICS or (name in CUSTOM_METRICS and CUSTOM_METRICS[name].lower_is_better)


def format_metric_name(metric_name: str) -> str:
    """Returns the spelling of a metric in a paper.

    >>> format_metric_name("graded_ndcg@20"), format_metric_name("hit_rate@5")
    ('Graded NDCG@20', 'Hit rate@5')
    """
    name, separator, cutoff = metric_name.partition("@")
    title = " ".join(word.upper() if word in _ACRONYMS else word for word in name.split("_"))
    return f"{title[:1].upper()}{title[1:]}{separator}{cutoff}"
