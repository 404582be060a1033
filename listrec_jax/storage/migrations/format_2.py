"""Completes the final checkpoint of formats 1 and 2, which did not store the order of the histories."""

from listrec_jax.data.sequences import order_entries
from listrec_jax.data.tasks import RECOMMEND_LISTS, TASKS
from listrec_jax.storage.checkpoints import Checkpoint


def upgrade_final_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    tree, metadata = checkpoint.tree, {"task": RECOMMEND_LISTS.name} | checkpoint.metadata
    if "list_order" in tree["data"]:
        return checkpoint
    if TASKS[metadata["task"]].has_positions:
        positions = tree["data"]["follow_values"]
        tree["data"]["list_order"] = order_entries(positions, positions.data)
    return Checkpoint(tree | {"unseen_item_order": None, "unseen_list_order": None}, metadata)
