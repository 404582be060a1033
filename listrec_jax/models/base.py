"""The interface of a model, with the defaults that most models use."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Feedback, Histories
from listrec_jax.data.tasks import RANKING_TASKS, Task
from listrec_jax.errors import ListrecError, UnsupportedError, make_unknown_name_error
from listrec_jax.models.hyperparameters import ModelConfig, SearchSpace
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import Ranking, ScoreCallback, Scores
from listrec_jax.retrieval.top_k import rank_top_k
from listrec_jax.types import Key, PyTree, Scalar

type RoundInfo = Mapping[str, Scalar]
"""Diagnostics of one training round, such as its log-posterior."""

type Side = Literal["list", "user"]

POPULARITY_TERM = "popularity"  # The name of the terms that `Histories.popularity_weight` scales.


class Contribution(NamedTuple):
    """Additive terms of one score. The contributions of each side sum to the score."""

    side: Side  # Whether the terms are attributed to the list's contents or to the user's history.
    kind: str  # "item", "list", or the name of a term that is neither.
    values: np.ndarray
    indices: np.ndarray | None = None  # The item or list of each value.


class HistoryTerms(NamedTuple):
    """The user side of the contributions to several scores. All terms of a column sum to its score."""

    kind: str  # "item", "list", or the name of a term that is neither.
    values: np.ndarray  # [terms, lists]
    indices: np.ndarray | None = None  # The item or list of each row.

    def get_contribution(self, column: int) -> Contribution:
        return Contribution("user", self.kind, self.values[:, column], self.indices)


class TermReason(NamedTuple):
    """The reason for a cause that belongs to no item or list."""

    reason_type: str
    sentence: str


def make_term(side: Side, name: str, value: Scalar) -> Contribution:
    """Returns a contribution that belongs to no item or list."""
    return Contribution(side, name, np.reshape(value, 1))


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """Immutable training data and hyperparameters. Everything learned is in a separate state.

    The state is any pytree of arrays; a SciPy CSR array is a leaf. A subclass implements `score`, and `init`
    and `advance` if it learns anything. Its hyperparameters are its further dataclass fields.

    `prepare_state` and the methods that receive its result also run in serving processes, which may have
    forked. There the state holds NumPy arrays, and these methods must not call JAX.
    """

    data: Feedback

    name: ClassVar[str]
    tasks: ClassVar[tuple[Task, ...]] = RANKING_TASKS
    replaces: ClassVar[str | None] = None  # A config of that model gets this one for its `tasks`.
    train_defaults: ClassVar[Mapping[str, float]] = {}  # The `train` settings that it then gets.
    search_space: ClassVar[SearchSpace] = SearchSpace()
    needs: ClassVar[tuple[str, ...]] = ()  # Required tables other than list_items.
    reads: ClassVar[tuple[str, ...]] = ("items", "lists")  # The fields of `Histories` that affect scores.
    scores_each_list: ClassVar[bool] = True  # False for a model that selects lists as a set.
    accepts_device_state: ClassVar[bool] = False  # Whether validation may leave the state on the devices.
    scores_list_text: ClassVar[bool] = False  # Whether an added list without items is scored by its words.
    term_reasons: ClassVar[Mapping[str, TermReason]] = {}  # By the name of a term on the user side.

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

    @property
    def has_popularity_term(self) -> bool:
        """Whether `score` and `explain` apply `Histories.popularity_weight`."""
        return False

    @property
    def is_scorable(self) -> np.ndarray:
        """[lists] whether the list has content that this model scores. Only such lists are recommended."""
        has_items = self.data.list_lengths > 0
        needs_text = self.data.is_added & ~has_items
        if self.scores_list_text and needs_text.any():
            return has_items | (needs_text & self.data.has_known_words)
        return has_items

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
        """Derives the serving tables from a stripped state. The methods below receive the result."""
        return state

    def update_prepared_state(self, state: PyTree, previous: PyTree, lists: np.ndarray) -> PyTree:
        """Returns `prepare_state(state)`, given its result from before `lists` were edited or added."""
        return self.prepare_state(state)

    def score(self, state: PyTree, histories: Histories) -> Scores:
        """Returns the scores of every list for each history, of known and unknown users alike."""
        raise NotImplementedError

    def rank_lists(
        self, state: PyTree, histories: Histories, mask: Mask, k: int, callback: ScoreCallback | None = None
    ) -> Ranking:
        """Returns the best `k` lists that `mask` allows for each history."""
        return rank_top_k(self.score(state, histories), mask, self.data.tie_break_order, k, callback)

    def has_usable_history(self, histories: Histories) -> np.ndarray:
        """Returns, for each history, whether it has anything that this model reads."""
        has_items = csr.count_per_row(histories.items) > 0
        has_lists = csr.count_per_row(histories.lists) > 0
        if self.reads == ("lists",):
            return has_lists
        if self.reads == ("items",):
            has_lists &= self.data.uses_derived_items(histories)
        return has_items | has_lists

    def explain(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[list[Contribution]]:
        """Returns the contributions to the score of each of `lists`, one user's results in rank order."""
        raise UnsupportedError(f"{self.name} cannot explain its scores")

    def explain_history(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
        """Returns the user side of `explain` as matrices. Overriding it makes reasons faster."""
        by_kind = defaultdict(list)
        for column, contributions in enumerate(self.explain(state, history, lists)):
            for side, kind, values, indices in contributions:
                if side == "user":
                    keys = np.zeros(len(values), int) if indices is None else indices
                    by_kind[kind, indices is not None].append((values, keys, np.full(len(values), column)))
        terms = []
        for (kind, has_indices), entries in by_kind.items():
            values, keys, columns = map(np.concatenate, zip(*entries, strict=True))
            indices, rows = np.unique(keys, return_inverse=True)
            matrix = np.zeros((len(indices), len(lists)))
            np.add.at(matrix, (rows, columns), values)
            terms.append(HistoryTerms(kind, matrix, indices if has_indices else None))
        return terms

    def get_tie_reason(self, state: PyTree) -> TermReason | None:
        """Returns the reason of a result that no term raised, or None if such results go by popularity."""
        return None

    def get_report_histograms(self, state: PyTree) -> dict[str, np.ndarray]:
        """Returns positive values of a stripped state that the report plots as histograms, by title."""
        return {}

    def edited(self, state: PyTree, lists: np.ndarray, *, before: int) -> PyTree:
        """Returns the stripped state after the items of `lists` changed in `data`.

        `state` has the earlier edits. `before` is its number of lists, so an index from there up is new.
        """
        if (lists >= before).any():
            raise UnsupportedError(f"{self.name} represents a list only by its followers, so cannot add one")
        return state


@dataclasses.dataclass(frozen=True, eq=False)
class ConfiguredModel[Config: ModelConfig](Model):
    """A model whose hyperparameters are declared in the typed class `config_class`."""

    config: Config

    config_class: ClassVar[type[ModelConfig]] = ModelConfig

    @classmethod
    def from_settings(cls, data: Feedback, settings: Mapping[str, Any]) -> Self:
        config: Any = cls.config_class.from_mapping(settings)
        return cls(data, config)
