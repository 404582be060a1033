import numpy as np
import pandas as pd
import pytest
from scipy import stats

from listrec_jax.evaluation import significance


def test_paired_test_and_interval_equal_scipy():
    first, second = np.random.default_rng(0).random((2, 50))
    expected = stats.ttest_rel(first, second)
    assert significance.estimate_mean(first - second)[1:] == pytest.approx(
        (*expected.confidence_interval(), expected.pvalue)
    )
    assert significance.compute_paired_p_value(first, first) == 1
    assert significance.compute_paired_p_value(first[:1], second[:1]) == 1


@pytest.mark.parametrize(("name", "exponent"), [("auc", 1), ("mae", 1), ("rmse", 2)])
def test_interval_of_a_pooled_metric_equals_a_bootstrap_over_users(name, exponent):
    rng = np.random.default_rng(0)
    weights = rng.geometric(0.1, 1000) - 1
    values = np.where(weights, rng.random(1000) + weights / 50, np.nan)

    def pool_values(values, weights, axis=-1):
        return (np.nansum(values**exponent * weights, axis) / weights.sum(axis)) ** (1 / exponent)

    per_user = pd.DataFrame({name: values, significance.WEIGHT_COLUMNS[name]: weights})
    estimate = significance.estimate_mean(significance.compute_user_values(per_user, name))
    low, high = stats.bootstrap(
        (values, weights), pool_values, paired=True, n_resamples=2000, method="percentile", rng=0
    ).confidence_interval
    assert estimate.mean == pytest.approx(pool_values(values, weights))
    assert estimate.high - estimate.low == pytest.approx(high - low, rel=0.07)
