import json
import runpy

import pytest
import support

import listrec_jax as listrec
from listrec_jax.config import flatten_config

LAUNCHER_PATH = support.ROOT / "launch.py"


@pytest.fixture(scope="module")
def parse_overrides():
    return runpy.run_path(str(LAUNCHER_PATH))["parse_overrides"]


def test_help_lists_flags():
    stdout = support.run_python(LAUNCHER_PATH, "--help")
    assert all(flag in stdout for flag in ("--config CONFIG", "--workdir", "--plugin", "--config.data.path"))


def test_launcher_trains_with_overrides(tmp_path):
    (tmp_path / "flags.txt").write_text("--config.seed=3\n")
    (tmp_path / "plugin.py").write_text("print('plugin loaded')")
    launcher = support.run_python(
        LAUNCHER_PATH,
        *("--config.train.rounds", "2", "--config.report.enabled", "false", "--config.eval.ks=10,20,50"),
        *("--config=glb", f"--workdir={tmp_path}/run", f"--plugin={tmp_path}/plugin.py"),
        *(f"--flagfile={tmp_path}/flags.txt", *support.SMALL_FLAGS),
        wait=False,
    )
    stdout, stderr = launcher.communicate(timeout=200)
    assert launcher.returncode == 0, stderr
    assert "plugin loaded" in stdout and "recall@50" in stdout and "checkpoint" not in stderr.lower()
    config = json.loads((tmp_path / "run" / "config.json").read_text("utf-8"))
    assert (config["seed"], config["train"]["rounds"], config["report"]["enabled"]) == (3, 2, False)


def test_mistake_prints_one_error():
    launcher = support.run_python(LAUNCHER_PATH, "--config=lire", "--config.model.dim=many", wait=False)
    stdout, stderr = launcher.communicate(timeout=200)
    assert (launcher.returncode, stdout) == (1, "")
    (message,) = stderr.splitlines()
    assert message.startswith("error: ") and "model.dim" in message


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("lire:thesis", {"model.step_size": "1", "eval.ks": "10,50", "refit": "false", "data.path": "1"}),
        ("lire", {"data.names.lists:list_id": "id", "eval.ks": "5", "refit": "None", "label": "a b=c"}),
        ("max_credit", {"model.others": "all"}),
        ("max_credit", {"model.others": "20"}),
        ("thesis_beta", {"seeds": "0,1"}),
    ],
)
def test_overrides_equal_those_of_train_command(parse_overrides, name, settings):
    overrides = parse_overrides(listrec.load_config(name), settings)
    expected = dict(flatten_config(listrec.load_config(name, settings)))
    assert dict(flatten_config(listrec.load_config(name, overrides))) == expected


def test_model_overrides_of_a_comparison_are_passed_on(parse_overrides):
    overrides = parse_overrides(listrec.load_config("thesis_beta"), {"seeds": "0,1", "model.dim": "4"})
    assert overrides == {"seeds": (0, 1), "model.dim": "4"}
