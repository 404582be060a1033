"""Lists the contributions to each score, redacted and labeled with ids and titles."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from listrec_jax.data.dataset import Catalog
from listrec_jax.models import operations
from listrec_jax.models.explanations import Contribution
from listrec_jax.models.popularity import Glb
from listrec_jax.serving.encoding import EncodedRequest
from listrec_jax.serving.ranking import RankingResult, iter_user_results
from listrec_jax.serving.redaction import Redactor
from listrec_jax.serving.snapshot import Snapshot


class _LabeledContribution(NamedTuple):
    """One term of a score. The fields are columns of `Recommender.explain`."""

    side: str
    kind: str  # "item", "list" or "term"
    part_id: str
    part: str  # The title, or the name of the term.
    value: float


def build_explanation_frame(
    snapshot: Snapshot, request: EncodedRequest, result: RankingResult, offset: int
) -> pd.DataFrame:
    """Returns one row per term of each result's score."""
    catalog, fallback_model, rows = snapshot.catalog, Glb(snapshot.model.data), []
    for results in iter_user_results(request.histories, result):
        model = snapshot.model if results.is_personalized else fallback_model
        contributions = operations.explain_scores(
            model, snapshot.prepared_state, results.history, results.pool_prefix
        )
        redactor = Redactor(snapshot, results.history)
        user_id = request.user_ids[results.row].as_py()
        for rank, column in enumerate(results.pool_columns, offset + 1):
            key = user_id, rank, catalog.lists.ids[results.pool_prefix[column]].as_py()
            redacted = redactor.redact_contributions(contributions[column])
            rows += [(*key, *term) for term in _label_contributions(redacted, catalog)]
    return pd.DataFrame(
        rows,
        columns=[
            catalog.task.query_column,
            "rank",
            catalog.task.target_column,
            *_LabeledContribution._fields,
        ],
    )


def _label_contributions(
    contributions: list[Contribution], catalog: Catalog
) -> Iterator[_LabeledContribution]:
    """Yields the terms of each contribution, the largest first."""
    for role, kind, values, indices in contributions:
        side = catalog.task.query if role == "user" else catalog.task.target
        if indices is None:
            yield _LabeledContribution(
                side, "term", "", catalog.task.term_labels.get(kind, kind), float(values.sum())
            )
            continue
        for position in np.argsort(-values, kind="stable"):
            index = indices[position]
            part_kind, vocabulary = (
                catalog.resolve_item(index) if kind == "item" else (catalog.task.target, catalog.lists)
            )
            part_id = vocabulary.ids[index].as_py()
            yield _LabeledContribution(
                side, part_kind, part_id, vocabulary.get_label(index), float(values[position])
            )
