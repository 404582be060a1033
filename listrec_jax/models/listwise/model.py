"""Trains and serves a user's module: score(u, l) = encode_history(u) · encode_lists(l) + ln q_l.

q is the distribution of the negatives. Training leaves ln q out, which corrects the softmax for the sampling.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from flax import nnx
from scipy.sparse import csr_array

from listrec_jax._internal import arrays, csr, parallel
from listrec_jax._internal.randomness import derive_seed, make_host_rng
from listrec_jax._internal.resources import check_memory
from listrec_jax.data.interactions import Histories
from listrec_jax.data.sequences import check_order
from listrec_jax.errors import ListrecError, UnsupportedError
from listrec_jax.models import custom_settings
from listrec_jax.models.base import ConfiguredModel, RoundInfo
from listrec_jax.models.custom_settings import OptimizerLike
from listrec_jax.models.explanations import Contribution, HistoryTerms, repeat_on_list_side
from listrec_jax.models.hyperparameters import SearchSpace
from listrec_jax.models.listwise import batches, network
from listrec_jax.models.listwise.module import BoundModule, ListwiseConfig
from listrec_jax.models.listwise.network import ListwiseState, StepInputs
from listrec_jax.models.listwise.scorer import ListwiseScorer, check_causality
from listrec_jax.models.warm_start import PreviousState, get_step_scale, transfer_arrays
from listrec_jax.retrieval.scores import Scores
from listrec_jax.training.divergence import check_parameter_bounds
from listrec_jax.training.listwise import OptimizerState
from listrec_jax.types import Key

MIN_STEPS_PER_EPOCH = 4  # On tiny data, the batch shrinks.


class ListwiseParts(NamedTuple):
    """The arguments of `register_listwise`."""

    module_class: Any
    optimizer: OptimizerLike
    compute_loss: Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class ListwiseModel(ConfiguredModel[ListwiseConfig]):
    """`make_listwise_model` subclasses it."""

    parts: ClassVar[ListwiseParts]
    needs = ("user_lists",)
    has_popularity_term = True

    @functools.cached_property
    def module(self) -> BoundModule:
        return BoundModule(self.parts.module_class, self.data, self.config)

    @functools.cached_property
    def training_histories(self) -> tuple[csr_array, csr_array | None]:
        """The ordered lists and, if the module reads them, items of the users who have enough of them."""
        list_counts = csr.count_per_row(self.data.follows)
        can_use_items = self.module.reads_items and not self.module.is_causal
        min_counts = np.where(can_use_items & (csr.count_per_row(self.data.consumed) > 0), 1, 2)
        users = np.flatnonzero(list_counts >= min_counts)
        if not len(users):
            raise UnsupportedError(
                f"{self.name} needs a history of at least two entries, but this data has none"
            )
        histories = self.data.get_histories(users)
        items = histories.get_ordered("items") if self.module.reads_items else None
        return histories.get_ordered("lists"), items

    def init(self, key: Key) -> ListwiseState:
        config = self.config
        if self.module.is_causal:
            check_order(self.data.list_order, self.name)
        parameter_count = sum(
            leaf.size for leaf in jax.tree.leaves(network.split_encoders(self.module.abstract_encoders)[1])
        )
        check_memory(
            40 * parameter_count + 32 * config.batch_size * config.negatives, f"training {self.name}"
        )
        _, params, _, constants = network.split_encoders(self.module.build_encoders(derive_seed(key)))
        return parallel.copy_to_host(ListwiseState(params, constants))

    def generate_epoch(self, rng: np.random.Generator, *, pack: bool) -> Iterator[batches.Batch]:
        lists, items = self.training_histories
        length = self.config.max_length
        epoch_rows = lists.nnz // length if pack else lists.shape[0]
        row_count = self.config.batch_size // (length if self.module.is_causal else batches.MAX_TARGET_COUNT)
        row_count = max(min(row_count, arrays.round_up_to_bucket(epoch_rows // (2 * MIN_STEPS_PER_EPOCH))), 1)
        row_count += -row_count % jax.device_count()
        if self.module.is_causal:
            return batches.generate_causal_batches(rng, lists, items, row_count, length, pack=pack)
        return batches.generate_masked_batches(rng, lists, items, row_count, length)

    def advance(self, key: Key, state: ListwiseState) -> tuple[ListwiseState, RoundInfo]:
        config, rng = self.config, make_host_rng(key)
        pack = self.module.is_causal and check_causality(self.module, state)
        run_step = network.make_step_function(
            self.module.network, self.parts.compute_loss, self.parts.optimizer, config
        )
        optimizer = custom_settings.make_optimizer(self.parts.optimizer, config)
        carry = (
            state.params,
            state.optimizer or OptimizerState.from_params(optimizer, state.params),
            np.float32(0),
        )
        constants = parallel.replicate_tree((state.constants, self.module.list_items))
        thresholds = np.cumsum(self.module.negative_weights * (self.data.list_lengths > 0), dtype=float)
        step_count = 0
        while step_count < config.steps:
            for batch in self.generate_epoch(rng, pack=pack):
                # One negative from each of equally probable strata: less noise than independent draws.
                quantiles = (np.arange(config.negatives) + rng.random(config.negatives)) / config.negatives
                inputs = StepInputs(
                    rng.integers(2**32, size=4, dtype=np.uint32),
                    np.searchsorted(thresholds, quantiles * thresholds[-1], "right").astype(np.int32),
                    np.array(batch.is_target.sum(), np.float32),
                    *constants,
                )
                carry = run_step(carry, inputs, batch)
                step_count += 1
        params, optimizer_state, loss_sum = carry
        check_parameter_bounds(params)
        return ListwiseState(params, state.constants, optimizer_state), {
            "loss": float(parallel.copy_to_host(loss_sum)) / step_count
        }

    def strip_optimizer_state(self, state: ListwiseState) -> ListwiseState:
        return dataclasses.replace(state, optimizer=None)

    def prepare_state(self, state: ListwiseState) -> ListwiseScorer:
        return ListwiseScorer(self.module, state)

    def score(self, state: ListwiseScorer, histories: Histories) -> Scores:
        return state.score(histories)

    def explain_history(
        self, state: ListwiseScorer, history: Histories, lists: np.ndarray
    ) -> list[HistoryTerms]:
        return state.explain_history(history, lists)

    def explain(
        self, state: ListwiseScorer, history: Histories, lists: np.ndarray
    ) -> list[list[Contribution]]:
        return repeat_on_list_side(state.explain_history(history, lists), "the list itself")

    def edited(self, state: ListwiseState, lists: np.ndarray, *, before: int) -> ListwiseState:
        """The scorer extends the tables, since finding them takes JAX."""
        return state

    def erase_users(self, state: ListwiseState, is_erased: np.ndarray) -> ListwiseState:
        """It learns nothing for a single user."""
        return state

    def adapt_to_update(self, previous: PreviousState, new_fraction: float) -> Self:
        step_size = self.config.step_size * get_step_scale(new_fraction)
        return dataclasses.replace(self, config=dataclasses.replace(self.config, step_size=step_size))

    def transfer_state(self, key: Key, previous: PreviousState) -> ListwiseState:
        initial = self.init(key)
        params = transfer_arrays(initial.params, previous._replace(state=previous.state.params))
        return dataclasses.replace(initial, params=params)


def make_listwise_model(
    name: str,
    parts: ListwiseParts,
    search_space: SearchSpace | None = None,
    setting_types: Mapping[str, object] | None = None,
) -> type[ListwiseModel]:
    """Returns the model class. Its settings are those of training, and the keyword-only ones of `parts`."""
    module_class = parts.module_class
    if not (
        isinstance(module_class, type)
        and issubclass(module_class, nnx.Module)
        and hasattr(module_class, "encode_history")
    ):
        raise ListrecError(
            f"{name}: `module_class` must be an nnx.Module class with `encode_history`, "
            f"got {module_class!r:.80}"
        )
    functions = module_class, parts.compute_loss, custom_settings.get_optimizer_function(parts.optimizer)
    common_names = [field.name for field in dataclasses.fields(ListwiseConfig) if field.name != "dim"]
    settings = custom_settings.collect_settings(name, ListwiseConfig(), common_names, functions)
    default_space = SearchSpace(grid={"dim": (32, 64, 128)}, ranges={"step_size": (0.001, 0.02)})
    attributes = {
        "name": name,
        "parts": parts,
        "reads": ("items", "lists") if network.takes_items(module_class.encode_history) else ("lists",),
        "config_class": custom_settings.make_config_class(ListwiseConfig, settings, setting_types),
        "search_space": search_space or default_space.filter_settings(settings.__contains__),
    }
    return type(name, (ListwiseModel,), attributes)
