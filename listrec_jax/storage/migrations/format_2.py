"""Completes the checkpoints of formats 1 and 2.

They have no order of the histories and no blends. Lire+ kept its offsets in its own state.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from listrec_jax.data.sequences import order_entries
from listrec_jax.data.tasks import RECOMMEND_LISTS, TASKS
from listrec_jax.models import blend
from listrec_jax.models.calibration import NO_OFFSETS, OFFSET_NAMES
from listrec_jax.models.lire_plus import state as lire_plus
from listrec_jax.storage.checkpoints import Checkpoint
from listrec_jax.storage.files import JsonObject
from listrec_jax.types import PyTree


@dataclasses.dataclass
class LirePlusState:
    """`ClassFinder` finds this class by its name and its fields."""

    params: PyTree
    features: PyTree
    optimizer: PyTree
    calibration: np.ndarray | None


def _split_offsets(state: PyTree) -> tuple[PyTree, Sequence[float]]:
    if not isinstance(state, LirePlusState):
        return state, NO_OFFSETS
    offsets = NO_OFFSETS if state.calibration is None else np.asarray(state.calibration).tolist()
    return lire_plus.LirePlusState(state.params, state.features, state.optimizer), offsets


def _add_selection(metrics: JsonObject, model_name: str, offsets: Sequence[float]) -> JsonObject:
    selection = {
        "weights": {model_name: 1.0},
        "rounds": {model_name: metrics["best_round"]},
        "offsets": offsets,
    }
    return metrics | {"blend": selection}


def upgrade_final_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    tree = checkpoint.tree
    metadata: JsonObject = {"task": RECOMMEND_LISTS.name} | checkpoint.metadata
    if "list_order" in tree["data"]:
        return checkpoint
    if TASKS[metadata["task"]].has_positions:
        positions = tree["data"]["follow_values"]
        tree["data"]["list_order"] = order_entries(positions, positions.data)
    tree["params"], offsets = _split_offsets(tree["params"])
    if any(offsets):
        name = metadata["model"]["name"]
        member = blend.StoredMember(metadata["model"], tree["params"])
        metadata["model"], tree["params"] = blend.join_members({name: member}, offsets)
        metadata["metrics"] = _add_selection(metadata["metrics"], name, offsets)
    return Checkpoint(tree | {"unseen_item_order": None, "unseen_list_order": None}, metadata)


def upgrade_round_checkpoint(checkpoint: Checkpoint, model_name: str) -> Checkpoint:
    if "member" in checkpoint.metadata:
        return checkpoint
    tree = dict(checkpoint.tree)
    metadata: JsonObject = {**checkpoint.metadata, "member": model_name, "finished": {}}
    for key, round_number in (("state", metadata["round"]), ("best_state", metadata["best_round"])):
        if key in tree:
            tree[key], offsets = _split_offsets(tree[key])
            if any(offsets) and metadata["metrics"]:
                metadata["metrics"] = _add_selection(metadata["metrics"], model_name, offsets)
            elif any(offsets):
                metadata["curve"][round_number - 1] |= dict(zip(OFFSET_NAMES, offsets, strict=True))
    return Checkpoint(tree, metadata)
