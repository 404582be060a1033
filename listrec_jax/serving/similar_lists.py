"""Ranks lists by their similarity to other lists. The result is the same for every model."""

import numpy as np

from listrec_jax._internal import csr
from listrec_jax.errors import ListrecError
from listrec_jax.retrieval.caps import rank_with_caps
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import PADDING_INDEX, Ranking
from listrec_jax.serving import request_ids
from listrec_jax.serving.encoding import EncodedRequest
from listrec_jax.serving.ranking import limit_result_count
from listrec_jax.serving.request import Ids
from listrec_jax.serving.snapshot import Snapshot


def select_query_lists(snapshot: Snapshot, list_ids: Ids | None, *, all_lists: bool) -> np.ndarray:
    """Returns the distinct indices of `list_ids`, or those of all lists that may be recommended."""
    candidate_mask = snapshot.context.candidate_mask
    if (list_ids is not None) == bool(all_lists):
        raise ListrecError("pass either `list_id` or `all_lists=True`")
    if all_lists:
        return np.flatnonzero(candidate_mask)
    if request_ids.is_keyed(list_ids):
        raise ListrecError("`list_id` must be one id or a collection of ids, not a mapping")
    indices = {
        key: snapshot.catalog.lists.find_index(key) for key in request_ids.parse_ids(list_ids, "list_id")
    }
    # One message for all three causes, so that it does not reveal that a private list exists.
    if invalid_ids := [key for key, index in indices.items() if index is None or not candidate_mask[index]]:
        raise ListrecError(
            f"`list_id` has lists that are unknown, empty or not recommendable: "
            f"{request_ids.format_ids(invalid_ids)}"
        )
    return np.array(list(dict.fromkeys(indices.values())), int)


def rank_similar_lists(snapshot: Snapshot, lists: np.ndarray, request: EncodedRequest, k: int) -> Ranking:
    """Returns the `k` lists most similar to each of `lists`, among the candidates of `request`."""
    data = snapshot.model.data

    def rank_rows(rows: np.ndarray, mask: Mask, depth: int) -> Ranking:
        nearest = data.similarity_index.find_similar(lists[rows], mask.candidate_mask, mask.excluded, depth)
        return Ranking(
            csr.to_padded(nearest, nearest.indices, depth, PADDING_INDEX),
            csr.to_padded(nearest, np.minimum(nearest.data, 1), depth, 0),
        )

    query_lists = csr.build_csr(np.ones(len(lists), int), lists, data.list_count)
    mask = Mask(request.mask.candidate_mask, excluded=query_lists)
    return rank_with_caps(rank_rows, mask, request.caps, limit_result_count(snapshot.model, k, len(lists)))
