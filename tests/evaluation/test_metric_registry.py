import numpy as np
import pytest
import support

import listrec_jax as listrec
from listrec_jax import ListrecError


def compute_miss_rate(recommended, held_out, data):
    return 1 - np.isin(held_out, recommended).mean()


def test_registered_metric_is_reported_and_selects_in_its_direction(tmp_path):
    listrec.register_metric(compute_miss_rate, name="misses", lower_is_better=True)
    dataset = support.make_small_dataset()
    metrics = support.train_run("als", dataset, tmp_path, eval__select="misses@20").metrics
    assert metrics["test"]["misses@10"] == pytest.approx(1 - metrics["test"]["recall@10"])
    assert metrics["validation"]["recall@20"] == max(row["recall@20"] for row in metrics["curve"])


def test_nan_leaves_a_user_out_and_padding_is_removed(tmp_path):
    @listrec.register_metric
    def count_results(recommended, held_out, data):
        assert (recommended >= 0).all()
        return len(recommended) if len(held_out) > 1 else np.nan

    run = support.train_run("glb", support.make_small_dataset(), tmp_path, eval__ks=(500,))
    assert run.metrics["test"]["count_results@10"] == 10
    assert run.metrics["test"]["count_results@500"] < support.SMALL["lists"]


@pytest.mark.parametrize(
    "function", [lambda *_: 1 / 0, lambda *_: np.inf, lambda lists, *_: lists, lambda: 0]
)
def test_faulty_metric_is_named(tmp_path, function):
    listrec.register_metric(function, name="faulty")
    with pytest.raises(ListrecError, match="the metric faulty must return"):
        support.train_run("glb", support.make_small_dataset(), tmp_path)


@pytest.mark.parametrize("name", ["recall", "auc", "a@5", "two words", ""])
def test_invalid_name_is_rejected(name):
    with pytest.raises(ListrecError, match="name"):
        listrec.register_metric(compute_miss_rate, name=name)
