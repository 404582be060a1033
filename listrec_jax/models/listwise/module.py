"""A user's module class, with the data and the settings that it is built from."""

import dataclasses
import functools
from typing import Annotated, Any

import numpy as np
from flax import nnx

from listrec_jax._internal import csr, forking, parallel
from listrec_jax._internal.schema import Setting
from listrec_jax.data.interactions import Feedback
from listrec_jax.data.sequences import Sequences
from listrec_jax.errors import ListrecError
from listrec_jax.models import custom_settings
from listrec_jax.models.hyperparameters import Dimension, ModelConfig, StepSize
from listrec_jax.models.listwise import network
from listrec_jax.models.listwise.network import Encoders, Network


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListwiseConfig(ModelConfig):
    dim: Dimension = 64
    step_size: StepSize = 0.005
    max_length: Annotated[
        int, Setting("The latest entries of a history that are read.", minimum=2, maximum=4096)
    ] = 50
    batch_size: Annotated[int, Setting("The most targets in one step.", minimum=1)] = 2048
    negatives: Annotated[
        int, Setting("Lists that a step samples, in proportion to √followers.", minimum=1)
    ] = 512
    steps: Annotated[
        int, Setting("Minimum steps in one round, which consists of complete epochs.", minimum=1)
    ] = 100


@dataclasses.dataclass(frozen=True, eq=False)
class BoundModule:
    """Every property is lazy, so that loading a run does not start JAX."""

    module_class: Any
    data: Feedback
    config: ListwiseConfig

    @property
    def reads_items(self) -> bool:
        return network.takes_items(self.module_class.encode_history)

    def build_encoders(self, seed: int) -> Encoders:
        module_class, rngs = self.module_class, nnx.Rngs(seed)
        module = module_class(
            self.data, rngs=rngs, **custom_settings.select_settings(module_class, self.config)
        )
        dim = 0 if hasattr(module, "encode_lists") else self._infer_history_shape(module)[-1]
        return Encoders(module, self.data.list_count, dim, rngs=rngs)

    def _infer_history_shape(self, module: nnx.Module) -> tuple[int, ...]:
        lists = Sequences.from_ordered(csr.make_empty(1, 1), self.config.max_length)
        shape = nnx.eval_shape(
            network.encode_history, nnx.clone(module), lists, lists if self.reads_items else None
        ).shape
        if shape[:-1] not in ((1,), (1, self.config.max_length)):
            raise ListrecError(
                f"{self.module_class.__name__}: `encode_history` must return [rows, dim] or "
                f"[rows, length, dim], but gave {shape} for 1 row of length {self.config.max_length}"
            )
        return shape

    @functools.cached_property
    def abstract_encoders(self) -> Encoders:
        """The encoders, with shapes in place of their arrays."""
        forking.check_usable(f"run {self.module_class.__name__}", forking.JAX)
        return nnx.eval_shape(lambda: self.build_encoders(0))

    @functools.cached_property
    def network(self) -> Network:
        return Network.from_encoders(self.abstract_encoders)

    @functools.cached_property
    def is_causal(self) -> bool:
        return len(self._infer_history_shape(self.abstract_encoders.module)) == 3

    @functools.cached_property
    def list_items(self) -> Sequences | None:
        encode_lists = getattr(self.module_class, "encode_lists", None)
        if encode_lists is None or not network.takes_items(encode_lists):
            return None
        return parallel.replicate_tree(self.data.get_list_sequences(self.config.max_length), local=True)

    @functools.cached_property
    def negative_weights(self) -> np.ndarray:
        """[trained lists], proportional to q."""
        return np.sqrt(self.data.trained.popularity + 1, dtype=np.float32)
