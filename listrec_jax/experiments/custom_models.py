"""Registers models that are defined by functions, or by a Flax module."""

from collections.abc import Callable

import jax
import optax
from flax import nnx
from ml_collections import ConfigDict

from listrec_jax.config import load_config
from listrec_jax.losses import compute_softmax_loss
from listrec_jax.models.base import Model
from listrec_jax.models.bpr import Bpr
from listrec_jax.models.custom_pairwise import CustomPairwiseModel, PairwiseFunctions
from listrec_jax.models.custom_settings import (
    OptimizerLike,
    collect_settings,
    get_optimizer_function,
    make_config_class,
)
from listrec_jax.models.hyperparameters import SearchSpace
from listrec_jax.models.listwise.model import ListwiseParts, make_listwise_model
from listrec_jax.models.pairwise import PairwiseConfig
from listrec_jax.models.registry import get_default_settings, register
from listrec_jax.training.pairwise import select_embedding_rows
from listrec_jax.training.pairwise_loop import RowSelector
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
    optimizer: OptimizerLike | None = None,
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
            the tables are `user_embeddings` and `list_embeddings`, each an array or a pytree of arrays. An
            optional `shared` holds dense parameters, which the loss and the score get as a last argument.
        compute_loss: `(user, positive, negative) -> scalar` to minimize, on the rows of one triple.
        compute_score: `(user, list) -> scalar` by which lists are ranked. The default is the dot product of
            the rows, and a loss that uses another score is then an error.
        select_rows: `(params, features, users, lists) -> (user rows, list rows)`, for side features; see
            `train_pairwise`. Serving calls it with NumPy arrays. A list's rows cannot depend on the user.
        build_features: `(data) -> features`, the constant NumPy arrays for `select_rows`.
        optimizer: an elementwise Optax optimizer, or a function that makes one from `model.step_size`, such
            as `optax.adam`. The default is SGD.
        search_space: what `trials` tunes. The default is BPR's, for the settings that this model has.

    Returns:
        A config for `train`, `compare` and `sweep`, with the rounds and early stopping of `bpr`.
    """
    functions = PairwiseFunctions(
        init_params, compute_loss, compute_score, select_rows, build_features, optimizer
    )
    configured = init_params, compute_loss, compute_score, build_features, get_optimizer_function(optimizer)
    settings = collect_settings(name, PairwiseConfig(), TRAINING_SETTINGS, configured)
    attributes = {
        "name": name,
        "config_class": make_config_class(PairwiseConfig, settings),
        "functions": functions,
    }
    attributes["search_space"] = search_space or Bpr.search_space.filter_settings(settings.__contains__)
    return _register_with_config(type(name, (CustomPairwiseModel,), attributes), "bpr")


def register_listwise(
    name: str,
    module_class: type[nnx.Module],
    *,
    optimizer: OptimizerLike = optax.adamw,
    compute_loss: Callable[..., jax.Array] = compute_softmax_loss,
    search_space: SearchSpace | None = None,
) -> ConfigDict:
    """Registers a neural model that predicts lists from a history, and returns its config.

    The model trains on all devices, resumes, compares, updates, serves and explains like a built-in one. Each
    keyword-only parameter of the module and the functions is a setting `model.NAME`, with the same default;
    `dim` and `max_length` need none.

    Args:
        name: the name that configs and stored runs use.
        module_class: it is built as `module_class(data, rngs=rngs, **settings)`, where `data` is `Feedback`.
            `encode_history(lists)` or `encode_history(lists, items)` takes `Sequences`. If it returns
            [rows, dim], it learns to predict masked lists; if [rows, length, dim], the list after each
            position. The optional `encode_lists(lists)` or `encode_lists(lists, items)` takes [n] indices and
            their items as `Sequences`, and returns [n, dim]. By default each list has a learned vector.
        optimizer: any Optax optimizer, or a function that makes one from `model.step_size`.
        compute_loss: `(target logit, negative logits) -> scalar`. The history's lists have logit −10⁹.
        search_space: what `trials` tunes. The default is `step_size` and, if the module has it, `dim`.

    Returns:
        A config for `train`, `compare` and `sweep`, with the rounds and early stopping of `lire_plus`.
    """
    model_class = make_listwise_model(
        name, ListwiseParts(module_class, optimizer, compute_loss), search_space
    )
    return _register_with_config(model_class, "lire_plus")


def _register_with_config(model_class: type[Model], base_config: str) -> ConfigDict:
    register(model_class)
    config = load_config(base_config)
    config.label = model_class.name
    config.model = ConfigDict(get_default_settings(model_class.name))
    return config
