"""The models, by the name that configs and stored runs use."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from listrec_jax.data.interactions import Feedback
from listrec_jax.data.tasks import Task
from listrec_jax.errors import ListrecError, UnsupportedError, make_unknown_name_error
from listrec_jax.models.abilities import ReplacesModel
from listrec_jax.models.base import ConfiguredModel, Model
from listrec_jax.models.baselines.als import Als
from listrec_jax.models.baselines.ease import Ease
from listrec_jax.models.baselines.fm import Fm
from listrec_jax.models.baselines.gf_cf import GfCf
from listrec_jax.models.baselines.knn import ListKnn, UserKnn
from listrec_jax.models.baselines.lightgcn import LightGcn
from listrec_jax.models.baselines.multicbr.model import MultiCbr
from listrec_jax.models.baselines.tfidf import Tfidf
from listrec_jax.models.baselines.topic_mf import TopicMf
from listrec_jax.models.baselines.transitions import Transitions
from listrec_jax.models.bpr import Bpr
from listrec_jax.models.coverage import CoverageModel
from listrec_jax.models.lire.model import Lire
from listrec_jax.models.lire_plus.model import LirePlus
from listrec_jax.models.lme import Lme
from listrec_jax.models.lme_completion import LmeCompletion
from listrec_jax.models.popularity import Glb, Pif, Ppop
from listrec_jax.models.ratings.als import AlsRatings
from listrec_jax.models.ratings.clicks import FmClicks
from listrec_jax.models.ratings.fm import FmRatings
from listrec_jax.models.ratings.knn import ItemKnnRatings, UserKnnRatings
from listrec_jax.models.ratings.topic_mf import TopicMfRatings
from listrec_jax.models.sequential import SEQUENCE_MODELS

BUILT_IN_MODELS: tuple[type[Model], ...] = (
    Glb, Ppop, Pif, Bpr, Lme, Lire, CoverageModel, LirePlus,
    UserKnn, ListKnn, Als, Tfidf, Fm, TopicMf, LightGcn, Ease, MultiCbr, GfCf, Transitions, *SEQUENCE_MODELS,
    LmeCompletion, UserKnnRatings, ItemKnnRatings, AlsRatings, FmRatings, TopicMfRatings, FmClicks,
)  # fmt: skip
REGISTRY = {model_class.name: model_class for model_class in BUILT_IN_MODELS}


def register[ModelClass: type[Model]](model_class: ModelClass) -> ModelClass:
    """A class decorator that registers a `Model` subclass under its `name`."""
    if REGISTRY.get(model_class.name) in BUILT_IN_MODELS:
        raise ListrecError(f"the name {model_class.name!r} belongs to a built-in model; choose another")
    REGISTRY[model_class.name] = model_class
    return model_class


def get_model_class(name: str) -> type[Model]:
    """Returns the model class registered as `name`."""
    if name not in REGISTRY:
        hint = "for a model of your own, import its file first, or pass it as --plugin"
        raise ListrecError(f"{make_unknown_name_error('model', name, REGISTRY)} ({hint})")
    return REGISTRY[name]


def get_config_name(model_class: type[Model]) -> str:
    """Returns the name by which a config selects `model_class` for one of its tasks."""
    return model_class.replaces if isinstance(model_class, ReplacesModel) else model_class.name


def find_task_model(name: str, task: Task) -> str:
    """Returns the model that replaces `name` in `task`, or else `name`."""
    replacements = (
        model.name
        for model in REGISTRY.values()
        if model.name != name == get_config_name(model) and task in model.tasks
    )
    return next(replacements, name)


def check_task_support(name: str, task: Task) -> None:
    """Raises `UnsupportedError`, with the models that can, if the model `name` cannot do `task`."""
    if task not in get_model_class(name).tasks:
        names = [get_config_name(model) for model in REGISTRY.values() if task in model.tasks]
        raise UnsupportedError(f"{name} cannot do the task {task.name}; these models can: {', '.join(names)}")


def get_default_settings(name: str) -> dict[str, Any]:
    """Returns the `model` section of a config for the model `name`, with its default hyperparameters."""
    model_class = get_model_class(name)
    if not issubclass(model_class, ConfiguredModel):
        return {"name": name}
    config = model_class.config_class()
    return {"name": name} | {
        key: value for key, value in dataclasses.asdict(config).items() if key not in config.unused_names
    }


def build_model(settings: Mapping[str, Any], data: Feedback) -> Model:
    """Returns the model `settings["name"]` over `data`. The other settings are its hyperparameters."""
    hyperparameters = {name: value for name, value in settings.items() if name != "name"}
    return get_model_class(settings["name"]).from_settings(data, hyperparameters)
