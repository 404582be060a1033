"""Grid and random search."""

import pandas as pd
import pytest
import support

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.config import check_training_config
from listrec_jax.experiments import fitting, search
from listrec_jax.models import registry


def test_sweep_selects_on_validation_and_resumes(cli, tmp_path, monkeypatch):
    workdir = tmp_path / "sweep"
    space = ["--grid", "model.similarity", "cosine", "pearson", "--range", "model.neighbours", "1", "50"]
    command = ["sweep", "--config=list_knn", *space, "--trials=4", f"--workdir={workdir}"]
    command += ["--config.report.enabled=false", *support.SMALL_FLAGS]
    status, output, errors = cli(*command)
    assert status == 0, errors
    trials = pd.read_csv(workdir / "trials.csv")
    assert len(trials) == 4 and "test" not in (workdir / "trials.json").read_text()
    best_run = listrec.train(workdir / "best.json", workdir=tmp_path / "best")
    assert best_run.metrics["validation"]["ndcg@20"] == pytest.approx(trials["validation ndcg@20"].max())
    monkeypatch.delattr(fitting, "run_rounds")
    assert cli(*command)[1] == output


def test_sweep_continues_after_a_diverged_trial_and_can_search_topics(tmp_path):
    grid = {"model.step_size": [1e6, 0.05], "model.topics": [0, 6]}
    config = support.make_config("fm", train__rounds=1)
    trials = listrec.sweep(config, support.make_small_dataset(), grid=grid, workdir=tmp_path).trials
    assert trials.failed.notna().tolist() == [False, False, True, True]
    assert trials["validation ndcg@20"].nunique() == 2


@pytest.mark.parametrize("content", ["[]", '{"trials": []}', "not JSON"])
def test_sweep_does_not_overwrite_another_trials_file(tmp_path, content):
    (tmp_path / "trials.json").write_text(content)
    with pytest.raises(ListrecError, match="other files"):
        listrec.sweep("ease", support.make_small_dataset(), grid={"model.l2": [1]}, workdir=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


@pytest.mark.parametrize("model_class", registry.BUILT_IN_MODELS, ids=lambda model_class: model_class.name)
def test_declared_search_space_has_valid_points(model_class):
    config = listrec.load_config("default")
    config.model.update(registry.get_default_settings(model_class.name))
    points = search.list_declared_points(config, 4, fixed_keys=())
    assert len(points) == (4 if len(config.model) > 1 else 0)
    for point in points:
        check_training_config(listrec.load_config(config, point))


def test_trials_alone_search_the_declared_space(tmp_path):
    options = {
        "trials": 3,
        "workdir": tmp_path,
        "settings": {"model.intercept": True, "report.enabled": False},
    }
    trials = listrec.sweep("ease", support.make_small_dataset(), **options).trials
    assert trials["model.l2"].nunique() == 3 and "model.intercept" not in trials
