"""What the models that learn from sampled triples have in common."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any

import flax.struct
import jax
import numpy as np
import optax
from jax.tree_util import Partial

from listrec_jax._internal import parallel
from listrec_jax._internal.randomness import get_key_data
from listrec_jax._internal.schema import Setting
from listrec_jax.data.interactions import Histories
from listrec_jax.models.embedding import EmbeddingConfig, EmbeddingModel
from listrec_jax.models.hyperparameters import EpochCount, L2Weight, NegativePool, StepSize
from listrec_jax.training.divergence import check_parameter_bounds
from listrec_jax.training.fold_in import choose_negatives
from listrec_jax.training.pairwise import choose_batch_size, select_embedding_rows, train_pairwise
from listrec_jax.training.pairwise_loop import PairwiseResult, RowSelector, count_steps_per_epoch
from listrec_jax.training.sampling import TripleSampler
from listrec_jax.types import Array, Key, PyTree

type RoundFunction = Callable[[Key, PyTree, PyTree], tuple[PyTree, dict[str, jax.Array]]]
"""One round as a pure function: (key, state, data) → (state, diagnostics)."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairwiseConfig(EmbeddingConfig):
    step_size: StepSize = 0.05
    l2: L2Weight = 0.01
    batch_size: Annotated[
        int,
        Setting("Triples per step; 0 chooses 1,024 to 131,072, from the size of the data.", maximum=2**22),
    ] = 0
    epochs: EpochCount = 40
    negative_pool: NegativePool = 1


class TrainingPhase(flax.struct.PyTreeNode):
    """A relation and the settings with which one round trains on it."""

    sampler: TripleSampler
    epochs: Array
    first_step_size: Array
    last_step_size: Array
    tolerance: Array | None
    l2: Array
    batch_size: int = flax.struct.field(pytree_node=False)
    negative_pool: int = flax.struct.field(pytree_node=False, default=1)

    @classmethod
    def from_config(
        cls,
        config: PairwiseConfig,
        sampler: TripleSampler,
        *,
        epochs: int | None = None,
        last_step: float = 1.0,
        tolerance: float = 0.0,
        negative_pool: int | None = None,
    ) -> "TrainingPhase":
        """Returns the phase on every device. Its step size falls linearly to the fraction `last_step`."""
        phase = cls(
            sampler=sampler,
            epochs=np.array(epochs or config.epochs, np.int32),
            first_step_size=np.array(config.step_size, np.float32),
            last_step_size=np.array(config.step_size * last_step, np.float32),
            tolerance=np.array(tolerance, np.float32) if tolerance else None,
            l2=np.array(config.l2, np.float32),
            batch_size=choose_batch_size(int(sampler.epoch_size), config.batch_size),
            negative_pool=negative_pool or config.negative_pool,
        )
        return parallel.replicate_tree(phase)

    def train_params(
        self,
        key: Key,
        params: PyTree,
        compute_loss: Callable[..., jax.Array],
        select_rows: RowSelector = select_embedding_rows,
        features: PyTree = None,
        **optimizer_options: Any,
    ) -> PairwiseResult:
        """Inside `run_round`, minimizes `compute_loss(user, positive, negative, l2=...)`."""
        step_count = self.epochs * count_steps_per_epoch(self.sampler, self.batch_size)
        return train_pairwise(
            key,
            params,
            self.sampler,
            Partial(compute_loss, l2=self.l2),
            epochs=self.epochs,
            batch_size=self.batch_size,
            step_size=Partial(_compute_step_size, self.first_step_size, self.last_step_size, step_count),
            select_rows=select_rows,
            features=features,
            negative_pool=self.negative_pool,
            tolerance=self.tolerance,
            axis_name=parallel.AXIS_NAME,
            **optimizer_options,
        )


def _compute_step_size(
    first: jax.Array, last: jax.Array, step_count: jax.Array, step: jax.Array
) -> jax.Array:
    return optax.linear_schedule(first, last, transition_steps=1)(step / step_count)


@functools.cache
def _map_round(round_function: RoundFunction) -> Callable[..., PyTree]:
    return parallel.make_data_parallel_step(
        lambda state, shared, _: round_function(shared[0], state, shared[1])
    )


def run_round(
    round_function: RoundFunction, key: Key, state: PyTree, data: PyTree
) -> tuple[PyTree, dict[str, jax.Array]]:
    """Runs `round_function` compiled, on all devices. The new state stays on them."""
    state, info = _map_round(round_function)(state, (get_key_data(key), data))
    check_parameter_bounds(state)
    return state, info


@dataclasses.dataclass(frozen=True, eq=False)
class PairwiseModel[Config: PairwiseConfig](EmbeddingModel[Config]):
    """An embedding model that learns from (user, followed list, other list) triples."""

    def make_list_sampler(self) -> TripleSampler:
        return TripleSampler.from_csr(self.data.follows, self.data.nonempty_lists)

    @functools.cached_property
    def list_phase(self) -> TrainingPhase:
        return TrainingPhase.from_config(self.config, self.make_list_sampler())

    def choose_fold_in_lists(self, history: Histories) -> tuple[np.ndarray, np.ndarray]:
        """Returns the positive and the negative lists from which one user is folded in."""
        followed = history.lists.indices
        return followed, choose_negatives(self.data.nonempty_lists, followed)
