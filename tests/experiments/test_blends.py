"""`listrec.blend`, and the config auto."""

import nights
import numpy as np
import pandas as pd
import pytest
import support

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.errors import UnsupportedError


def get_scores(run, **request):
    return run.recommend(**request, k=200, distinct=False).set_index("list_id").score


def test_score_is_the_weighted_sum_of_the_members_alone(get_trained_workdir):
    run = listrec.load(get_trained_workdir("blend"))
    weights, offsets = run.metrics["blend"]["weights"], run.metrics["blend"]["offsets"]
    members = {label: listrec.load(get_trained_workdir(label)) for label in weights}
    assert len(weights) > 1 and not any(offsets) and run.params.keys() == weights.keys()
    expected = sum(weights[label] * get_scores(member, users="u001") for label, member in members.items())
    pd.testing.assert_series_equal(
        get_scores(run, users="u001").sort_index(), expected.sort_index(), atol=1e-4
    )
    best_alone = max(member.metrics["validation"]["ndcg@20"] for member in members.values())
    assert run.metrics["validation"]["ndcg@20"] > best_alone


def test_choice_does_not_depend_on_the_test_split(tmp_path):
    follows = support.make_small_tables()["user_lists"]
    follows = follows.assign(
        split=np.random.default_rng(0).choice(["train"] * 4 + ["validation", "test"], len(follows))
    )
    choices = []
    for index, table in enumerate([follows, follows.drop(follows.query("split == 'test'").index[::2])]):
        dataset = listrec.from_frames(**support.make_small_tables() | {"user_lists": table})
        choices.append(support.train_run("blend", dataset, tmp_path / str(index)).metrics["blend"])
    assert choices[0] == choices[1]


def test_member_that_knows_only_followers_scores_an_added_copy_like_its_original(tmp_path):
    run = support.train_run(listrec.blend(["ease"]), support.make_small_dataset(), tmp_path)
    before = get_scores(run, users="u001")
    items = support.make_small_tables()["list_items"].query("list_id == @before.index[0]").item_id
    run.add_lists({"copy": items.tolist()})
    after = get_scores(run, users="u001")
    assert 0.7 * before.iloc[0] < after["copy"] < before.iloc[0]
    pd.testing.assert_series_equal(after.drop("copy"), before, atol=1e-6)
    sums = run.explain("u001", allow="copy").groupby("side").value.sum()
    np.testing.assert_allclose(sums, after["copy"], rtol=1e-4)
    assert run.recommend(lists=["copy", "l001"], explain=True).source[0] == "model"


def test_saved_config_keeps_the_settings_of_each_member(tmp_path):
    config = listrec.blend({"slow": listrec.load_config("bpr", {"train.rounds": 2}), "fast": "glb"})
    config = listrec.load_config(config, {"model.dim": 3, "report.enabled": False})
    run = listrec.train(config, support.make_small_dataset(), workdir=tmp_path)
    members = listrec.load_config(run.workdir / "config.json").model.members
    assert members.to_dict() == config.model.members.to_dict()
    assert (members.slow.model.dim, members.slow.train.rounds, members.fast.train.rounds) == (3, 2, 1)
    assert {path.name for path in (tmp_path / "tensorboard").iterdir()} == {"slow", "fast"}


def test_invalid_blends_are_clear_errors(tmp_path):
    for configs, message in (
        ([], "at least one"),
        (["als", "als"], "label of its own"),
        (["auto"], "one model"),
    ):
        with pytest.raises(ListrecError, match=message):
            listrec.blend(configs)
    with pytest.raises(ListrecError, match=r"model\.dim must be at least 1"):
        support.train_run("blend", tmp_path / "absent", tmp_path / "run", model__dim=0)
    for name, message in (("max_credit", "cannot be blended"), ("transitions", "positions or timestamps")):
        with pytest.raises(UnsupportedError, match=message):
            support.train_run(listrec.blend(["glb", name]), support.make_small_dataset(), tmp_path / name)


def test_blend_is_updated_published_and_compared(tmp_path):
    parent = support.train_run("blend", nights.make_old_dataset(), tmp_path / "parent")
    listrec.publish(parent.workdir, to=tmp_path / "live", force=True)
    dataset = nights.make_new_dataset()
    update = support.train_run("blend", dataset, tmp_path / "update", train__init_from=tmp_path / "live")
    assert update.metrics["init_from"]["warm_start"] == ("als" in parent.metrics["blend"]["weights"])
    assert next(iter(update.metrics["blend"]["weights"])) == next(iter(parent.metrics["blend"]["weights"]))
    fresh = support.train_run("blend", dataset, tmp_path / "fresh")
    checks = listrec.publish(fresh.workdir, to=tmp_path / "live").checks
    assert set(checks.result) == {"passed"} and checks.details.str.contains("ndcg@10").sum() == 2

    configs = [listrec.blend(["ease", "pif"]), "pif"]
    comparison = listrec.compare(
        configs,
        dataset,
        seeds=[0],
        trials=2,
        workdir=tmp_path / "comparison",
        settings={"report.enabled": False},
    )
    assert comparison.table.model.tolist() == ["ease+pif", "pif"]
    sweep = listrec.sweep(
        configs[0],
        dataset,
        grid={"model.l2": [1, 100]},
        workdir=tmp_path / "sweep",
        settings={"report.enabled": False},
    )
    assert sweep.trials["validation ndcg@20"].nunique() == 2


def make_tables(kind):
    tables, rng = dict(support.make_small_tables()), np.random.default_rng(0)
    if kind == "no follows":
        del tables["user_lists"]
    if kind == "ratings":
        tables["user_items"] = tables["user_items"].assign(
            rating=rng.integers(1, 6, len(tables["user_items"]))
        )
    return tables


@pytest.mark.parametrize(
    ("kind", "task", "expected_members"),
    [
        ("follows", "recommend_lists", {"lire_plus", "gf_cf"}),
        ("follows", "complete_lists", {"lire_plus", "gf_cf", "transitions", "lire_seq"}),
        ("no follows", "recommend_lists", {"pif", "tfidf", "glb"}),
        ("ratings", "predict_ratings", {"als", "fm", "list_knn"}),
    ],
)
def test_auto_tries_what_suits_the_data_and_is_as_good_as_the_best(tmp_path, kind, task, expected_members):
    metrics = support.train_run(
        "auto", listrec.from_frames(**make_tables(kind)), tmp_path, task=task, refit=False, train__rounds=1
    ).metrics
    alone = dict(map(str.split, metrics["choice"].partition("alone, ")[2].split(", ")))
    assert alone.keys() == expected_members
    values = list(map(float, alone.values()))
    if kind == "ratings":
        assert metrics["validation"]["rmse"] == pytest.approx(min(values), abs=1e-4)
    else:
        assert metrics["validation"]["ndcg@20"] >= max(values) - 1e-4
    assert metrics["choice"].startswith(next(iter(alone)))


def test_auto_is_the_default_and_says_what_it_chose(cli, tmp_path):
    flags = [f"--config.data.path={support.CASES / 'bookclub'}", "--config.train.rounds=1"]
    status, _, errors = cli("train", f"--workdir={tmp_path}", *flags)
    assert status == 0 and "auto chose lire_plus, since there is no validation data" in errors
    assert "no validation data" in (tmp_path / "report.html").read_text()


def test_auto_updates_only_the_members_of_its_parent(get_old_workdir, tmp_path):
    parent = get_old_workdir("lire_plus")
    metrics = support.train_run("auto", nights.make_new_dataset(), tmp_path, train__init_from=parent).metrics
    assert metrics["init_from"]["warm_start"] and "gf_cf" not in metrics["choice"]
