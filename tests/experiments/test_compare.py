"""Comparisons, comparison configs, and models from other frameworks."""

import json

import numpy as np
import pandas as pd
import pytest
import support
from scipy import stats
from support import SMALL_FLAGS

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.config import list_config_names
from listrec_jax.data import splits
from listrec_jax.experiments import fitting

NO_REPORT = {"report.enabled": False}


def test_comparison_aggregates_runs_and_resumes(tmp_path, monkeypatch):
    configs = {"glb": "glb", "b_p|r": support.make_config("bpr"), "ease": support.make_config("ease")}
    options = {
        "seeds": [0, 1],
        "workdir": tmp_path,
        "settings": NO_REPORT | {"eval.topics": 12, "model.dim": 8},
    }
    comparison = listrec.compare(configs, support.make_small_dataset(), **options)
    table = comparison.table.set_index("model")
    run_metrics = [listrec.load(tmp_path / "models" / f"b_p_r-{seed}").metrics for seed in (0, 1)]
    recalls = pd.Series([metrics["test"]["recall@20"] for metrics in run_metrics])
    assert table.loc["b_p|r", ["recall@20", "recall@20 sd"]].tolist() == pytest.approx(
        [recalls.mean(), recalls.std()]
    )
    assert not any(metrics["refit"] for metrics in run_metrics)
    assert comparison.per_user.query("model == 'b_p|r'")["recall@20"].mean() == pytest.approx(recalls.mean())
    assert table.p.isna().tolist() == [False, False, True] and table.p["glb"] < 0.05
    assert comparison.slices.set_index("model").loc["glb", "tail lists"] == 0
    assert (
        r"b\_p\textbar{}r" in (tmp_path / "results.tex").read_text("utf-8")
        and r"b_p\|r" in comparison.markdown
    )
    monkeypatch.delattr(fitting, "run_rounds")
    assert listrec.compare(configs, support.make_small_dataset(), **options).markdown == comparison.markdown


def test_unsupported_model_is_listed_with_the_reason(tmp_path):
    dataset = listrec.from_frames(**support.make_small_tables() | {"user_lists": None})
    comparison = listrec.compare(["pif", "bpr"], dataset, seeds=[0], workdir=tmp_path, settings=NO_REPORT)
    assert "bpr needs the table user_lists" in comparison.markdown
    assert pd.read_csv(tmp_path / "results.csv").model.tolist() == ["pif", "bpr"]


@pytest.mark.parametrize("has_listrec_run", [False, True])
def test_comparison_does_not_overwrite_other_files(tmp_path, has_listrec_run):
    (tmp_path / "models").mkdir()
    if has_listrec_run:
        support.train_run("glb", support.CASES / "bookclub", tmp_path / "models" / "mine")
    (tmp_path / "results.md").write_text("mine")
    with pytest.raises(ListrecError, match="other files"):
        listrec.compare(["glb"], support.make_small_dataset(), workdir=tmp_path)
    assert (tmp_path / "results.md").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["models", "results.md"]


def test_rankings_for_an_exported_split_are_evaluated_like_a_model(cli, tmp_path):
    assert cli("export", *SMALL_FLAGS, f"--output={tmp_path}/out")[0] == 0
    dataset, exported = listrec.generate(**support.SMALL).dataset(), listrec.read(tmp_path / "out")
    split, exported_split = splits.split_dataset(dataset, seed=0), splits.split_dataset(exported, seed=9)
    users, lists = (
        [int(index) for index in vocabulary.ids.to_pylist()]
        for vocabulary in (exported.catalog.users, exported.catalog.lists)
    )
    assert not (split.ground_truth["test"][users][:, lists] != exported_split.ground_truth["test"]).nnz
    list_ids = pd.read_csv(tmp_path / "out" / "list_ids.csv").list_id
    assert list_ids.tolist() == dataset.catalog.lists.ids.to_pylist()

    # A popularity ranking in which followed lists are not masked.
    rows = [
        (user, rank, index) for user in range(300) for rank, index in enumerate(split.train.tie_break_order)
    ]
    pd.DataFrame(rows, columns=["user_index", "rank", "list_index"]).to_csv(
        tmp_path / "external.csv", index=False
    )
    flags = ["--configs=glb", "--seeds=0", f"--rankings={tmp_path}/external.csv", *SMALL_FLAGS]
    status, _, errors = cli("compare", f"--workdir={tmp_path}/comparison", *flags)
    assert status == 0, errors
    results = pd.read_csv(tmp_path / "comparison" / "results.csv").set_index("model")
    assert results["ndcg@20"]["external"] == results["ndcg@20"]["glb"]


def test_comparison_config_applies_its_own_settings(tmp_path):
    for name, table in support.make_small_tables().items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    config = listrec.load_config("default", NO_REPORT | {"data.path": tmp_path, "eval.ks": "5"})
    config.model.l2 = 7.0
    config.compare = [("popular", "glb", {}), ("common", "ease", {}), ("own", "ease", {"model.l2": 9})]
    comparison = listrec.train(config, workdir=tmp_path / ".comparison", settings={"seeds": "4"})
    assert "recall@5" in comparison.table
    for label, l2 in (("common", 7), ("own", 9)):
        workdir = comparison.workdir / "models" / f"{label}-4"
        saved_config = listrec.load_config(workdir / "config.json")
        assert (saved_config.model.l2, saved_config.data.path) == (l2, str(tmp_path))
        assert listrec.load(workdir).metrics["data"]["users"] == support.SMALL["users"]


@pytest.mark.parametrize("name", [name for name in list_config_names() if name.startswith("thesis_")])
def test_thesis_experiment_runs(tmp_path, name):
    config = listrec.load_config(name)
    settings = {f"data.generated.{key}": value for key, value in support.SMALL.items()}
    if name == "thesis_sizes":
        assert list(
            listrec.train(name, workdir=tmp_path, settings=settings).workdir.glob("figures/sizes_*.pdf")
        )
        return
    settings |= NO_REPORT | {"seeds": "0", "train.rounds": 1, "eval.slices": False}
    if name in ("thesis_beta", "thesis_convergence", "thesis_algorithms"):
        settings |= {"model.epochs": 2, "model.dim": 12}
    comparison = listrec.train(name, workdir=tmp_path, settings=settings)
    assert comparison.table.model.tolist() == [label for label, _, _ in config.compare]
    assert "Liu (2016)" in comparison.markdown
    if name == "thesis_beta":
        assert comparison.table["auc published"].tolist() == [0.9778, 0.9787, 0.9830, 0.9819, 0.9800]
        assert " on auc against" in comparison.caption and "auc published" in comparison.markdown


def test_tests_and_intervals_are_on_the_shown_metric_against_the_baseline(tmp_path):
    options = {"seeds": [0], "baseline": "pif", "metrics": ["mrr@5", "auc"], "settings": NO_REPORT}
    comparison = listrec.compare(
        ["glb", "pif", "ease"], support.make_small_dataset(), workdir=tmp_path, **options
    )
    values = comparison.per_user.pivot(index="user_id", columns="model", values="mrr@5")
    tests = {label: stats.ttest_rel(values[label], values["pif"]) for label in ("glb", "ease")}
    smaller, larger = sorted(tests, key=lambda label: tests[label].pvalue)
    table, differences = (
        comparison.table.set_index("model"),
        comparison.differences.set_index(["metric", "model"]),
    )
    assert table.p[smaller] == pytest.approx(2 * tests[smaller].pvalue) and np.isnan(table.p["pif"])
    assert table.p[larger] == pytest.approx(max(tests[larger].pvalue, table.p[smaller]))
    assert differences.loc[("mrr@5", "ease"), ["low", "high"]].tolist() == pytest.approx(
        tests["ease"].confidence_interval()
    )
    assert table.loc["glb", ["mrr@5 low", "mrr@5 high"]].tolist() == pytest.approx(
        stats.ttest_1samp(values["glb"], 0).confidence_interval()
    )
    assert differences.difference["auc", "ease"] == pytest.approx(table.auc["ease"] - table.auc["pif"])
    assert "on mrr@5 against pif" in comparison.caption
    assert r"Model & MRR@5 & AUC \\" in comparison.latex


def test_cold_start_slices_equal_those_of_a_run_and_have_counts(tmp_path):
    dataset, settings = support.make_small_dataset(), NO_REPORT | {"eval.candidates": "cold"}
    comparison = listrec.compare(
        ["pif"], dataset, seeds=[0], workdir=tmp_path / "comparison", settings=settings
    )
    run = listrec.train("pif", dataset, workdir=tmp_path / "run", settings=settings | {"eval.slices": True})
    table = pd.read_csv(tmp_path / "comparison" / "slices.csv")
    for name in ("users without lists", "lists without followers"):
        expected = run.metrics["slices"][name.replace(" ", "_")]
        assert table[[name, f"{name} n"]].iloc[0].tolist() == pytest.approx(
            [expected["recall@20"], expected["users"]]
        )
        assert f"{name} (n = {expected['users']})" in comparison.markdown


def test_metric_that_is_registered_later_is_computed_for_finished_runs(tmp_path, monkeypatch):
    options = {"seeds": [0], "workdir": tmp_path, "settings": NO_REPORT}
    listrec.compare(["glb", "pif"], support.make_small_dataset(), **options)
    monkeypatch.delattr(fitting, "run_rounds")
    listrec.register_metric(lambda lists, _, data: data.popularity[lists].mean(), name="followers")
    comparison = listrec.compare(
        ["glb", "pif"], support.make_small_dataset(), metrics=["followers@10"], **options
    )
    assert comparison.table["followers@10"].tolist() == pytest.approx(comparison.table["mean_popularity@10"])
    assert comparison.table.p.count() == 1


def test_trials_give_each_model_the_same_budget_on_validation(cli, tmp_path):
    command = ["compare", "--configs=glb,ease,list_knn", "--seeds=3,4", "--config.model.similarity=pearson"]
    command += ["--config.report.enabled=false", f"--workdir={tmp_path}", *SMALL_FLAGS]
    for trial_count in (2, 5):  # A larger budget continues the search.
        status, _, errors = cli(*command, f"--trials={trial_count}")
        assert status == 0, errors
    results = pd.read_csv(tmp_path / "results.csv").set_index("model")
    for label in ("ease", "list_knn"):
        directory = tmp_path / "trials" / label
        trials, default = pd.read_csv(directory / "trials.csv"), listrec.load_config(label)
        keys = [key for key in trials if key.startswith("model.")]
        assert len(trials) == 5 and "model.similarity" not in keys
        assert [default[key] for key in keys] in trials[keys].to_numpy().tolist()
        assert "test" not in json.dumps(json.loads((directory / "trials.json").read_text())["trials"])
        best = listrec.train(directory / "best.json", workdir=tmp_path / f".{label}").metrics
        assert best["validation"]["ndcg@20"] == pytest.approx(trials["validation ndcg@20"].max())
        assert results["ndcg@20"][label] == pytest.approx(best["test"]["ndcg@20"])
    assert not (tmp_path / "trials" / "glb").exists()


def test_trials_keep_a_setting_that_the_configs_compare(tmp_path):
    default_l2 = listrec.load_config("ease").model.l2
    configs = {str(l2): listrec.load_config("ease", {"model.l2": l2}) for l2 in (default_l2, 5.0)}
    options = {"seeds": [0], "trials": 3, "workdir": tmp_path, "settings": NO_REPORT}
    tuning = listrec.compare(configs, support.make_small_dataset(), **options).tuning
    assert tuning.trials.tolist() == [2, 2] and not tuning.settings.str.contains("l2").any()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--baseline=glbb", "unknown baseline 'glbb'"),
        ("--metrics=recal@20", "unknown metric 'recal@20'"),
        ("--metrics=recall@0", "at least 1"),
        ("--trials=0", "trials must be"),
    ],
)
def test_invalid_option_is_rejected_before_training(cli, tmp_path, flag, message):
    status, _, errors = cli("compare", "--configs=glb", flag, f"--workdir={tmp_path}/out", *SMALL_FLAGS)
    assert status and message in errors and not (tmp_path / "out").exists()
