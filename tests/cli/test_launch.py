import json

import support

LAUNCHER_PATH = support.ROOT / "launch.py"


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
