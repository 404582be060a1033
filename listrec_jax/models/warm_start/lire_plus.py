"""The warm start of Lire+."""

import dataclasses

import numpy as np

from listrec_jax.models.lire_plus.model import LirePlus
from listrec_jax.models.lire_plus.state import LirePlusState
from listrec_jax.models.warm_start.transfer import (
    PreviousState,
    adapt_model,
    check_shape,
    get_step_scale,
    transfer_arrays,
    transfer_state,
)
from listrec_jax.training.listwise import init_optimizer
from listrec_jax.types import Key


class _UpdatedLirePlus(LirePlus):
    """An update evaluates few users, a few times. NumPy does that sooner than XLA compiles the scorer."""

    accepts_device_state = False


@adapt_model.register
def _adapt_lire_plus(model: LirePlus, new_fraction: float, previous: PreviousState) -> LirePlus:
    step_scale = get_step_scale(new_fraction)
    # Everything about a new list is new, so its row takes the full step.
    list_step_ratios = np.where(previous.mapping.lists.is_matched, 1, 1 / step_scale).astype(np.float32)
    # After one epoch of small steps, recall stays below a fresh model's. This rounds up to two.
    steps = max(model.config.steps, len(model.follow_counts) // model.layout.batch_size + 1)
    config = dataclasses.replace(model.config, step_size=model.config.step_size * step_scale, steps=steps)
    return _UpdatedLirePlus(model.data, config, list_step_ratios[:, None])


@transfer_state.register
def _transfer_lire_plus(model: LirePlus, key: Key, previous: PreviousState) -> LirePlusState:
    previous_features, rank = previous.state.features.item_features, model.config.rank
    check_shape("an item's features", previous_features.shape[1:], (rank,))
    no_features = np.zeros((model.data.item_count, rank), np.float32)
    initial = model.init(key, previous.mapping.items.map_table(previous_features, no_features))
    # Only the list embeddings depend on ids, whatever the number of rows of the other parameters.
    embeddings = transfer_arrays(
        {"list_embeddings": initial.params.list_embeddings},
        previous._replace(state={"list_embeddings": previous.state.params.list_embeddings}),
    )
    params = dataclasses.replace(previous.state.params, **embeddings)
    return dataclasses.replace(
        initial, params=params, optimizer=init_optimizer(params), calibration=previous.state.calibration
    )
