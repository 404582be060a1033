"""Gives each result of a request its reason."""

from listrec_jax.models import operations
from listrec_jax.serving.causes import select_reference_lists
from listrec_jax.serving.encoding import EncodedRequest
from listrec_jax.serving.item_reasons import ItemReasonWriter
from listrec_jax.serving.ranking import RankingResult, iter_user_results
from listrec_jax.serving.reason_text import Reason
from listrec_jax.serving.reason_writer import ReasonWriter
from listrec_jax.serving.snapshot import Snapshot


def build_reasons(snapshot: Snapshot, request: EncodedRequest, result: RankingResult) -> list[Reason]:
    """Returns one reason per result, by user and then by rank."""
    model = snapshot.model
    reference_lists = select_reference_lists(model.data)
    if not operations.scores_each_list(model):  # A gain in a set has no counterpart outside the set.
        reference_lists = reference_lists[:0]
    writer_class = ItemReasonWriter if snapshot.catalog.task.target == "item" else ReasonWriter
    reasons = []
    for results in iter_user_results(request.histories, result):
        writer = writer_class(snapshot, results, request.user_ids[results.row].as_py())
        reasons += writer.write_reasons(reference_lists)
    return reasons
