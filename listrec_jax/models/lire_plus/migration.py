"""Converts the format 1 state of Lire+."""

import jax
import numpy as np
import optax

from listrec_jax.models.lire_plus.state import LirePlusFeatures, LirePlusParams, LirePlusState
from listrec_jax.training.listwise import OptimizerState
from listrec_jax.types import PyTree


def _convert_params(state: dict[str, PyTree], slot: str) -> LirePlusParams:
    return LirePlusParams(
        list_embeddings=state[f"{slot}/e"],
        content_projection=state[f"{slot}/P"],
        cold_content_projection=state[f"{slot}/P_cold"],
        item_projection=state[f"{slot}/Q"],
        history_projection=state[f"{slot}/U"],
        prior_weights=state[f"{slot}/B"],
        user_gate_weights=state[f"{slot}/a"],
        list_gate_weights=state[f"{slot}/b"],
    )


def convert_format_1_state(state: dict[str, PyTree]) -> LirePlusState:
    """Returns the typed form of a finished or mid-training format 1 `state`."""
    features = LirePlusFeatures.from_earlier_fields(
        item_features=state["features"],
        overlap_neighbors=state["overlaps"],
        cofollow_neighbors=state["cofollows"],
        statistics_mean=state["centre"],
        statistics_std=state["spread"],
    )
    optimizer = None
    if "value/e" in state:
        # Format 1 averaged gradients of the log-likelihood, which is the negative loss.
        first_moments = jax.tree.map(np.negative, _convert_params(state, "mu"))
        adam = optax.ScaleByAdamState(state["steps"], first_moments, _convert_params(state, "nu"))
        optimizer = OptimizerState.from_earlier_fields(_convert_params(state, "value"), adam)
    return LirePlusState(_convert_params(state, "average"), features, optimizer)
