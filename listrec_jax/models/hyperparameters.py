"""The base class of model configs, and the hyperparameters that several models have."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Annotated, ClassVar

from listrec_jax._internal.schema import ConfigSection, Setting

Dimension = Annotated[int, Setting("Size of each embedding.", minimum=1)]
StepSize = Annotated[float, Setting("Learning rate.")]
L2Weight = Annotated[float, Setting("Weight λ of the L2 penalty.")]
EpochCount = Annotated[int, Setting("Passes over the training pairs in one round.", minimum=1)]
NegativePool = Annotated[
    int, Setting("Half of the negatives are the hardest of this many draws.", minimum=1, maximum=256)
]
TopicCount = Annotated[int, Setting("LDA topics of the item text; 0 ignores the text.", maximum=32_767)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchSpace:
    """The hyperparameters that `compare` and `sweep` tune when they are given `trials`, by name."""

    grid: Mapping[str, Sequence[object]] = dataclasses.field(default_factory=dict)  # The values to try.
    ranges: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)  # As in `sweep`.

    def filter_settings(self, is_searched: Callable[[str], bool]) -> "SearchSpace":
        return SearchSpace(
            grid={name: values for name, values in self.grid.items() if is_searched(name)},
            ranges={name: bounds for name, bounds in self.ranges.items() if is_searched(name)},
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(ConfigSection):
    """The `model` section of a config. A subclass declares one model's hyperparameters and defaults."""

    key_prefix = "model."
    unused_names: ClassVar[Set[str]] = frozenset()  # Inherited settings that have no effect on the model.
