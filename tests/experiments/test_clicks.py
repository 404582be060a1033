"""The task predict_clicks."""

import functools
import pickle

import numpy as np
import pandas as pd
import pytest
import support
from scipy.special import expit, logit
from sklearn import metrics
from tiny_runs import publish_run

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.storage.finished_run import FinishedRun

pytestmark = pytest.mark.xdist_group("clicks")


@functools.cache
def make_tables():
    tables = listrec.generate(**support.SMALL, impressions_per_user=150, user_attributes=True).tables
    impressions = tables["impressions"].sample(frac=1, random_state=0, ignore_index=True)
    return tables | {"impressions": impressions.assign(timestamp=1.7e9 + impressions.index)}


def make_dataset(**changes):
    return listrec.from_frames(
        **make_tables() | changes, context=["slot", "device"], user_attributes=["age", "club"]
    )


def train_run(dataset, workdir, name="fm", **settings):
    return listrec.train(
        name,
        dataset,
        workdir=workdir,
        settings={"task": "predict_clicks", "report.enabled": False} | settings,
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    dataset = make_dataset(impressions=make_tables()["impressions"][:-5000])
    return listrec.load(
        train_run(dataset, tmp_path_factory.mktemp("clicks"), "auto", **{"report.enabled": True}).workdir
    )


def test_metrics_equal_scikit_learn_and_beat_the_biases(run):
    holdout, means = FinishedRun.load(run.workdir).record.holdout, run.metrics["test"]
    assert len(holdout.users) == pytest.approx(0.1 * (len(make_tables()["impressions"]) - 5000), abs=1)
    assert means["auc"] == pytest.approx(metrics.roc_auc_score(holdout.ratings, holdout.model_ratings))
    assert means["log_loss"] == pytest.approx(
        metrics.log_loss(holdout.ratings, holdout.model_ratings), rel=1e-5
    )
    assert means["log_loss"] < 0.95 * run.metrics["popularity"]["test"]["log_loss"]
    assert holdout.model_ratings.mean() == pytest.approx(holdout.ratings.mean(), abs=0.02)
    assert (run.workdir / "figures" / "calibration.svg").exists()


def test_recovers_the_effect_of_the_slot(run):
    pairs = make_tables()["impressions"][["user_id", "list_id"]][:2000]
    logits = [logit(run.predict(pairs.assign(slot=slot)).probability).mean() for slot in range(1, 11)]
    expected = -np.log(np.arange(1, 11))
    np.testing.assert_allclose(logits - np.mean(logits), expected - expected.mean(), atol=0.12)
    for missing in (pairs, pairs.assign(slot=None, device="unseen")):
        assert logit(run.predict(missing).probability).mean() == pytest.approx(np.mean(logits), abs=0.03)


def test_separates_the_slot_from_the_quality_that_decides_it_and_learns_products(tmp_path):
    rng, count = np.random.default_rng(0), 60_000
    qualities, items, is_phone = rng.normal(size=100), rng.integers(100, size=count), rng.random(count) < 0.5
    is_top = rng.random(count) < expit(2 * qualities[items])
    logits = qualities[items] - 3 + is_top + is_phone * (items % 2 - 0.5)
    rows = pd.DataFrame(
        {"user_id": rng.integers(500, size=count), "item_id": items, "top": is_top, "phone": is_phone}
    )
    dataset = listrec.from_frames(
        impressions=rows.assign(clicked=rng.logistic(size=count) < logits),
        items={"item_id": range(100), "format": ["long", "short"] * 50},
        item_attributes=["format"],
        context=["top", "phone"],
    )
    run = train_run(dataset, tmp_path)

    def compute_effects(column):
        first, second = (
            logit(run.predict(rows[:4000].assign(**{column: value})).probability) for value in (False, True)
        )
        return (second - first).groupby(items[:4000] % 2).mean()

    np.testing.assert_allclose(compute_effects("top"), [1, 1], atol=0.2)
    np.testing.assert_allclose(compute_effects("phone"), [-0.5, 0.5], atol=0.2)


def test_recommend_ranks_by_probability_and_attributes_describe_unknown_users(run):
    for user, attributes in (("u001", {}), ("zed", {"club": "Space"})):
        results = run.recommend(user, attributes=attributes, include_seen=True)
        predicted = run.predict(results[["user_id", "list_id"]].assign(**attributes))
        np.testing.assert_allclose(results.score, predicted.probability, rtol=1e-4)
    assert results.title.str.startswith("Space").mean() >= 0.5
    assert pickle.loads(pickle.dumps(run)).roles is run.roles and run.roles.target == "list"


def test_lists_need_no_other_table(tmp_path):
    run = train_run(listrec.from_frames(impressions=make_tables()["impressions"][:3000]), tmp_path)
    assert list(listrec.predict(tmp_path, {"user_id": ["u001"], "list_id": ["l001"]})) == [
        "user_id",
        "list_id",
        "probability",
    ]
    assert len(run.recommend("u001")) == 10


def test_update_evaluation_gate_and_erasure(run, tmp_path):
    live, impressions = tmp_path / "live", make_tables()["impressions"]
    listrec.publish(run.workdir, to=live)
    evaluation = listrec.evaluate(live, make_dataset()).metrics
    assert evaluation["unseen"]["auc"] == pytest.approx(run.metrics["test"]["auc"], abs=0.04)
    listrec.load(live).erase_users("u001")
    for settings in ({"train.init_from": str(live)}, {}):
        update = train_run(make_dataset(), tmp_path / f"next{len(settings)}", **settings)
        assert not settings or update.metrics["init_from"]["warm_start"]
        assert "log_loss" in listrec.publish(update.workdir, to=live).checks.to_string()
    served = listrec.load(live)
    assert served.predict(impressions[impressions.user_id == "u001"]).attrs["unknown"]
    others = impressions[impressions.user_id != "u001"][:100]
    pd.testing.assert_frame_equal(served.predict(others), update.predict(others))
    for path in live.glob("**/run.json"):
        data = FinishedRun.load(path.parent).artifact.data
        assert (
            data.follow_context["slot"].shape[0]
            == data.follow_values.nnz
            <= (impressions.user_id != "u001").sum()
        )


def test_gate_rejects_inverted_clicks(run, tmp_path):
    publish_run(run.workdir, tmp_path / "live")
    inverted = make_tables()["impressions"].assign(clicked=lambda frame: ~frame.clicked)
    with pytest.raises(ListrecError, match="gone or changed"):
        listrec.publish(
            train_run(make_dataset(impressions=inverted), tmp_path / "run").workdir, to=tmp_path / "live"
        )


def test_compare_and_inspect(tmp_path):
    dataset, settings = (
        make_dataset(impressions=make_tables()["impressions"][:5000]),
        {"task": "predict_clicks"},
    )
    comparison = listrec.compare(["fm", "bpr"], dataset, workdir=tmp_path, seeds=[0], settings=settings)
    assert {"auc", "log_loss"} <= set(comparison.table) and "fm" in comparison.verdict.headline
    assert listrec.inspect(dataset, settings=settings)["Tasks"].supported.iloc[-1] == "yes"


def test_command_line_and_http_match_python(run, cli, tmp_path):
    pairs = make_tables()["impressions"][["user_id", "list_id", "slot", "device"]][:5]
    expected = run.predict(pairs).probability
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    _, output, _ = cli("predict", "--workdir", run.workdir, "--pairs_file", tmp_path / "pairs.csv")
    np.testing.assert_allclose(
        [float(line.split(",")[2]) for line in output.splitlines()[1:]], expected, rtol=1e-6
    )
    response = support.post_json(run, "predict", {"pairs": pairs.to_dict("records")})
    np.testing.assert_allclose([row["probability"] for row in response["results"]], expected)
    for pair, message in (
        ({"list_id": "l001", "slto": 1}, "'slto'"),
        ({"item_id": "i001"}, "'item_id'"),
        ({}, "list_id is empty"),
    ):
        assert message in support.post_json(run, "predict", {"pairs": [{"user_id": "u001"} | pair]})["detail"]
