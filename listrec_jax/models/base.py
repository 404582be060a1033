"""The interface of a model, with the defaults that most models use."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from listrec_jax.data.interactions import Feedback, Histories
from listrec_jax.data.tasks import RANKING_TASKS, Task
from listrec_jax.errors import ListrecError, make_unknown_name_error
from listrec_jax.models.hyperparameters import ModelConfig, SearchSpace
from listrec_jax.retrieval.scores import Scores
from listrec_jax.types import Key, PyTree, Scalar

type RoundInfo = Mapping[str, Scalar]
"""Diagnostics of one training round, such as its log-posterior."""


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """Immutable training data and hyperparameters. Everything learned is in a separate state.

    A subclass implements `score`, and `init` and `advance` if it learns anything. Its hyperparameters are its
    further dataclass fields. It gains each of `listrec_jax.models.abilities` by defining its members.

    `init` and `advance` return the training state, `strip_optimizer_state` the parameters that a run stores,
    and `prepare_state` the tables from which it scores. The first two are pytrees of arrays, in which a SciPy
    CSR array is a leaf.
    """

    data: Feedback

    name: ClassVar[str]
    tasks: ClassVar[tuple[Task, ...]] = RANKING_TASKS
    search_space: ClassVar[SearchSpace] = SearchSpace()
    needs: ClassVar[tuple[str, ...]] = ()  # Required tables other than list_items.
    reads: ClassVar[tuple[str, ...]] = ("items", "lists")  # The fields of `Histories` that affect scores.

    @classmethod
    def from_settings(cls, data: Feedback, settings: Mapping[str, Any]) -> Self:
        """Returns the model with the hyperparameters in `settings`."""
        fields = {field.name: field for field in dataclasses.fields(cls) if field.name != "data"}
        for name in settings:
            if name not in fields:
                raise make_unknown_name_error(f"setting of {cls.name}", name, fields)
        for name, field in fields.items():
            if field.init and name not in settings and field.default is field.default_factory:
                raise ListrecError(f"{cls.name} needs the setting model.{name}")
        return cls(data, **settings)

    def init(self, key: Key) -> PyTree:
        """Returns the state before the first round."""
        return {}

    def advance(self, key: Key, state: PyTree) -> tuple[PyTree, RoundInfo]:
        """Runs one training round, and leaves `state` unmodified. A closed-form model can fit in `init`."""
        return state, {}

    def strip_optimizer_state(self, state: PyTree) -> PyTree:
        """Returns `state` without what only further training needs. A finished run stores the result."""
        return state

    def prepare_state(self, state: PyTree) -> PyTree:
        """Returns what `score` reads, given stripped parameters as NumPy arrays.

        `load` calls it. If it runs no JAX computation, a process can load a run and then fork.
        """
        return state

    def score(self, state: PyTree, histories: Histories) -> Scores:
        """Returns the scores of every list for each history, of known and unknown users alike."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class ConfiguredModel[Config: ModelConfig](Model):
    """A model whose hyperparameters are declared in the typed class `config_class`."""

    config: Config

    config_class: ClassVar[type[ModelConfig]] = ModelConfig

    @classmethod
    def from_settings(cls, data: Feedback, settings: Mapping[str, Any]) -> Self:
        config: Any = cls.config_class.from_mapping(settings)
        return cls(data, config)
