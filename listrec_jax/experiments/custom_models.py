"""Registers a pairwise model that is defined by functions alone."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
from ml_collections import ConfigDict

from listrec_jax.config import load_config
from listrec_jax.errors import ListrecError
from listrec_jax.models.bpr import Bpr
from listrec_jax.models.custom_pairwise import CustomPairwiseModel, PairwiseFunctions, get_keyword_defaults
from listrec_jax.models.hyperparameters import SearchSpace
from listrec_jax.models.pairwise import PairwiseConfig
from listrec_jax.models.registry import register
from listrec_jax.training.pairwise import RowSelector, select_embedding_rows
from listrec_jax.types import PyTree

TRAINING_SETTINGS = ("step_size", "batch_size", "epochs", "negative_pool")


def register_pairwise(
    name: str,
    init_params: Callable[..., PyTree],
    compute_loss: Callable[..., jax.Array],
    *,
    compute_score: Callable[..., jax.Array] | None = None,
    select_rows: RowSelector = select_embedding_rows,
    build_features: Callable[..., PyTree] | None = None,
    search_space: SearchSpace | None = None,
) -> ConfigDict:
    """Registers a model that learns from (user, followed list, other list) triples, and returns its config.

    The model trains on all devices, resumes, compares, serves and explains like a built-in one. An unknown
    user is folded in by minimizing `compute_loss` over the user's rows. Each keyword-only parameter of the
    functions is a setting `model.NAME`, with the same default; `dim` and `l2` need none.

    Args:
        name: the name that configs and stored runs use.
        init_params: `(key, data) -> params`, a pytree of tables. `data` has `user_count`, `list_count`,
            `item_count` and the SciPy matrices `follows`, `consumed` and `list_items`. Without `select_rows`,
            the tables are `user_embeddings` and `list_embeddings`, each an array or a pytree of arrays.
        compute_loss: `(user, positive, negative) -> scalar` to minimize, on the rows of one triple.
        compute_score: `(user, list) -> scalar` by which lists are ranked. The default is the dot product of
            the rows, and a loss that uses another score is then an error.
        select_rows: `(params, features, users, lists) -> (user rows, list rows)`, for side features; see
            `train_pairwise`. Serving calls it with NumPy arrays. A list's rows cannot depend on the user.
        build_features: `(data) -> features`, the constant NumPy arrays for `select_rows`.
        search_space: what `trials` tunes. The default is BPR's, for the settings that this model has.

    Returns:
        A config for `train`, `compare` and `sweep`, with the rounds and early stopping of `bpr`.
    """
    functions = PairwiseFunctions(init_params, compute_loss, compute_score, select_rows, build_features)
    settings = _collect_settings(name, [init_params, compute_loss, compute_score, build_features])
    config_class = _make_config_class(settings)
    attributes = {"name": name, "config_class": config_class, "functions": functions}
    attributes["search_space"] = search_space or Bpr.search_space.filter_settings(settings.__contains__)
    register(type(name, (CustomPairwiseModel,), attributes))
    config = load_config("bpr")
    config.label = name
    config.model = ConfigDict({"name": name} | settings)
    return config


def _collect_settings(name: str, functions: list[Callable[..., PyTree] | None]) -> dict[str, Any]:
    """Returns the defaults of the training settings and of the functions' keyword-only parameters."""
    built_in_defaults = dataclasses.asdict(PairwiseConfig())
    parameters = [
        item for function in filter(None, functions) for item in get_keyword_defaults(function).items()
    ]
    own_defaults = {
        setting: default for setting, default in parameters if default is not inspect.Parameter.empty
    }
    defaults = built_in_defaults | own_defaults
    for setting, _ in parameters:
        if setting == "name" or not isinstance(defaults.get(setting), bool | int | float | str):
            raise ListrecError(
                f"{name}: the keyword-only parameter `{setting}` needs a number, a bool or a string as its "
                "default, and cannot be called `name`"
            )
    return {setting: defaults[setting] for setting in (*TRAINING_SETTINGS, *dict(parameters))}


def _make_config_class(settings: dict[str, Any]) -> type[PairwiseConfig]:
    """Returns a subclass of `PairwiseConfig` with `settings` as defaults."""
    inherited_types = {field.name: field.type for field in dataclasses.fields(PairwiseConfig)}
    fields = [(name, inherited_types.get(name, type(default)), default) for name, default in settings.items()]
    return dataclasses.make_dataclass(
        "CustomConfig", fields, bases=(PairwiseConfig,), frozen=True, kw_only=True
    )
