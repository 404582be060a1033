"""The SVD model: μ + b_u + b_i + p_u·q_i. With timestamps, each bias also has a term for each period."""

import dataclasses
from typing import Annotated, NamedTuple

import numpy as np

from listrec_jax._internal.schema import Setting
from listrec_jax.data.dataset import Pairs
from listrec_jax.data.timestamps import MIN_EPOCH_SECONDS
from listrec_jax.errors import ListrecError
from listrec_jax.models.hyperparameters import SearchSpace
from listrec_jax.models.ratings.base import fit_biases
from listrec_jax.models.ratings.factorization import FactorConfig, FactorModel, FactorParams
from listrec_jax.models.warm_start import PreviousState, transfer_arrays
from listrec_jax.types import Key

PERIOD_L2 = 25.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlsRatingsConfig(FactorConfig):
    periods: Annotated[
        int, Setting("Periods with equally many ratings, each with its own biases.", minimum=1, maximum=256)
    ] = 32


class PeriodBiases(NamedTuple):
    end_times: tuple[float, ...]  # Of each period but the last.
    user_biases: np.ndarray  # [users, periods]
    item_biases: np.ndarray  # [items, periods]


def _check_time_scale(times: np.ndarray, end_times: tuple[float, ...]) -> None:
    """Raises if only one side has dates, so that every pair would be in the first or in the last period."""
    are_counters = times.max() < MIN_EPOCH_SECONDS <= end_times[0]
    if are_counters or end_times[-1] < MIN_EPOCH_SECONDS <= times.min():
        raise ListrecError(
            "the timestamps of the pairs and of the training data are on different scales (dates in one, "
            "counters or spreadsheet day numbers in the other); write both the same way"
        )


@dataclasses.dataclass(frozen=True, eq=False)
class AlsRatings(FactorModel[AlsRatingsConfig]):
    name = "als_ratings"
    replaces = "als"
    config_class = AlsRatingsConfig
    search_space = SearchSpace(grid={"dim": (6, 12, 24), "periods": (1, 8, 32)})

    def separate_side_terms(self, params: FactorParams) -> FactorParams:
        """Fits the biases by period to the residuals."""
        pairs, period_count = self.rated_pairs, self.config.periods
        if pairs.times is None or period_count == 1:
            return params
        end_times = np.quantile(pairs.times, np.arange(1, period_count) / period_count, method="lower")
        periods = np.searchsorted(end_times, pairs.times)
        user_count, item_count = self.ratings.shape
        user_biases, item_biases = fit_biases(
            self.ratings.data - super().compute_ratings(params, pairs),
            groups=(
                periods + period_count * pairs.users.astype(int),
                periods + period_count * pairs.targets.astype(int),
            ),
            sizes=(user_count * period_count, item_count * period_count),
            l2=PERIOD_L2,
        )
        tables = user_biases.reshape(user_count, -1), item_biases.reshape(item_count, -1)
        return params.replace(side_terms=PeriodBiases(tuple(end_times.tolist()), *tables))

    def compute_ratings(self, state: FactorParams, pairs: Pairs) -> np.ndarray:
        """A pair without a time is in the latest period."""
        ratings = super().compute_ratings(state, pairs)
        if (biases := state.side_terms) is None:
            return ratings
        if pairs.times is not None and len(pairs.times):
            _check_time_scale(pairs.times, biases.end_times)
        periods = -1 if pairs.times is None else np.searchsorted(biases.end_times, pairs.times)
        user_terms = biases.user_biases[pairs.users, periods] * (pairs.users >= 0)
        return ratings + user_terms + biases.item_biases[pairs.targets, periods] * (pairs.targets >= 0)

    def get_latest_biases(self, state: FactorParams) -> tuple[np.ndarray, np.ndarray]:
        if (biases := state.side_terms) is None:
            return super().get_latest_biases(state)
        return state.user_biases + biases.user_biases[:, -1], state.item_biases + biases.item_biases[:, -1]

    def transfer_state(self, key: Key, previous: PreviousState) -> FactorParams:
        """Each round fits the biases by period again, for periods that move with the data."""
        return transfer_arrays(
            self.init(key), previous._replace(state=previous.state.replace(side_terms=None))
        )
