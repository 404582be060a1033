"""One run: its metrics, refitting, resuming, and its saved config."""

import dataclasses
import json
import shutil
import signal
import struct
import typing

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import support
from tensorboardX.proto.event_pb2 import Event

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.data import splits
from listrec_jax.models import registry
from listrec_jax.storage import checkpoints, run_directory

NOT_REFITTED = "held-out follows were not trained on"


def load_result(workdir):
    """Returns the bytes of a run's state, and its metrics without the duration."""
    artifact = run_directory.RunDirectory(workdir).load_artifact()
    state = [support.to_dense(leaf).tobytes() for leaf in jax.tree.leaves(artifact.state)]
    return state, artifact.metrics | {"seconds": 0}


def count_trained_follows(workdir):
    return run_directory.load_finished_artifact(workdir).data.follows.nnz


def make_split_follows():
    follows = support.make_small_tables()["user_lists"]
    split_names = np.random.default_rng(0).choice(["train"] * 4 + ["validation", "test"], len(follows))
    return follows.assign(split=split_names)


def make_dataset(follows, **options):
    return listrec.from_frames(**support.make_small_tables() | {"user_lists": follows}, **options)


def test_metrics_and_refit(get_trained_workdir):
    workdir = get_trained_workdir("bpr")
    metrics = json.loads((workdir / "metrics.json").read_text())
    for split_name in ("validation", "test"):
        assert {"auc", "recall@10", "ndcg@10", "recall@20", "ndcg@20"} <= metrics[split_name].keys()
    assert metrics["validation"]["ndcg@20"] == max(point["ndcg@20"] for point in metrics["curve"])
    assert count_trained_follows(workdir) == splits.build_feedback(support.make_small_dataset()).follows.nnz


def test_test_split_does_not_affect_the_state(tmp_path):
    follows = make_split_follows()
    fewer_follows = follows.drop(follows.query("split == 'test'").index[::2])
    for name, table in (("all", follows), ("fewer", fewer_follows)):
        support.train_run("bpr", make_dataset(table), tmp_path / name, refit=False)
    assert load_result(tmp_path / "all")[0] == load_result(tmp_path / "fewer")[0]


def test_split_column_is_refitted_and_a_research_layout_is_not(cli, tmp_path):
    dataset = make_dataset(make_split_follows())
    metrics = support.train_run("glb", dataset, tmp_path / "own").metrics
    assert metrics["refit"] and NOT_REFITTED not in metrics["split"]
    assert count_trained_follows(tmp_path / "own") == splits.build_feedback(dataset).follows.nnz

    listrec.export(tmp_path / "layout", dataset)
    flags = [f"--config.data.path={tmp_path / 'layout'}", "--config.report.enabled=false"]
    _, output, _ = cli("train", "--config=glb", f"--workdir={tmp_path / 'research'}", *flags)
    metrics = listrec.load(tmp_path / "research").metrics
    assert not metrics["refit"] and NOT_REFITTED in metrics["split"] and NOT_REFITTED in output
    assert count_trained_follows(tmp_path / "research") < count_trained_follows(tmp_path / "own")


def test_early_stopping_and_sampled_evaluation(tmp_path):
    changes = {"model__step_size": 0, "train__rounds": 30, "train__patience": 2, "eval__max_users": 50}
    metrics = support.train_run("bpr", support.make_small_dataset(), tmp_path, **changes).metrics
    assert (metrics["best_round"], len(metrics["curve"]), metrics["test"]["users"]) == (1, 3, 50)
    assert metrics["test"]["sampled_from"] > 100


def train_with_interruptions(config, workdir):
    """Interrupts the run after every checkpoint until it finishes. Returns the number of interruptions."""
    with support.interrupt_after_checkpoint():
        for interruption_count in range(100):
            try:
                settings = {"train.checkpoint_seconds": 0}
                listrec.train(config, support.make_small_dataset(), workdir=workdir, settings=settings)
            except KeyboardInterrupt:
                (workdir / "checkpoints" / ".DS_Store").touch()
            else:
                return interruption_count
    raise AssertionError("the run did not finish")


@pytest.mark.parametrize("name", ["lire", "lire_plus", "lightgcn", "als", "fm"])
def test_run_interrupted_after_every_checkpoint_has_the_same_result(tmp_path, get_trained_workdir, name):
    assert train_with_interruptions(support.make_config(name), tmp_path) >= 5
    assert load_result(tmp_path) == load_result(get_trained_workdir(name))


KILLED_DURING_SAVE_SCRIPT = """
import signal, sys, support
from listrec_jax.storage import checkpoints

write_manifest = checkpoints.write_manifest

def kill_during_second_save(directory, manifest):
    if manifest["metadata"]["round"] == 2:
        signal.raise_signal(signal.SIGKILL)
    write_manifest(directory, manifest)

checkpoints.write_manifest = kill_during_second_save
support.train_run("lire", support.make_small_dataset(), sys.argv[1], train__checkpoint_seconds=0)
"""


def read_logged_steps(workdir, tag):
    steps = []
    for path in (workdir / "tensorboard").iterdir():
        records = path.read_bytes()
        while records:  # A record is an 8-byte length, a 4-byte CRC, the event and a 4-byte CRC.
            (length,) = struct.unpack_from("<Q", records)
            event = Event.FromString(records[12 : 12 + length])
            steps += [event.step for value in event.summary.value if value.tag == tag]
            records = records[16 + length :]
    return steps


def test_run_killed_during_a_save_resumes(tmp_path, get_trained_workdir):
    process = support.run_python("-c", KILLED_DURING_SAVE_SCRIPT, tmp_path, wait=False)
    _, errors = process.communicate(timeout=200)
    assert process.returncode == -signal.SIGKILL, errors
    assert read_logged_steps(tmp_path, "ndcg_at_20") == [1, 2]
    with pytest.raises(ListrecError, match="not finished"):
        listrec.load(tmp_path)
    support.train_run("lire", support.make_small_dataset(), tmp_path)
    assert load_result(tmp_path) == load_result(get_trained_workdir("lire"))
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"final", "record"}
    assert read_logged_steps(tmp_path, "ndcg_at_20") == [1, 2, 3]


def test_same_command_loads_the_run_and_another_is_rejected(get_trained_workdir, tmp_path, monkeypatch):
    workdir, dataset = (
        shutil.copytree(get_trained_workdir("bpr"), tmp_path / "run"),
        support.make_small_dataset(),
    )
    monkeypatch.delattr(checkpoints, "save_checkpoint")
    assert support.train_run("bpr", dataset, workdir).metrics == listrec.load(workdir).metrics
    with pytest.raises(ListrecError, match=r"model\.dim was 12, now 5"):
        support.train_run("bpr", dataset, workdir, model__dim=5)
    with pytest.raises(ListrecError, match=r"other data \(user_lists\)"):
        support.train_run("bpr", make_dataset(support.make_small_tables()["user_lists"][1:]), workdir)
    with run_directory.lock_directory(workdir), pytest.raises(ListrecError, match="another run"):
        support.train_run("bpr", dataset, workdir)
    with pytest.raises(ListrecError, match="other files"):
        support.train_run("bpr", dataset, workdir.parent)
    with pytest.raises(ListrecError, match="is a file"):
        support.train_run("bpr", dataset, workdir / "run.json")


def test_saved_config_names_the_path_that_was_passed(tmp_path, monkeypatch):
    monkeypatch.chdir(support.CASES)
    run = support.train_run("glb", "bookclub", tmp_path / "first")
    monkeypatch.chdir(tmp_path)
    assert listrec.train(run.workdir / "config.json").metrics["data"] == run.metrics["data"]


def test_saved_config_of_a_dataset_requires_data(get_trained_workdir, tmp_path):
    config_path = get_trained_workdir("glb") / "config.json"
    with pytest.raises(ListrecError, match="does not name that data"):
        listrec.train(config_path, workdir=tmp_path)
    run = listrec.train(config_path, workdir=tmp_path, settings={"data.path": support.CASES / "bookclub"})
    assert run.metrics["data"]["lists"] == 5


@pytest.mark.parametrize("settings", [{"data.min_rating": 3}, {"data.names.recommendable": "public"}])
def test_restriction_that_cannot_apply_to_a_dataset_is_an_error(tmp_path, settings):
    with pytest.raises(ListrecError, match="applies only to data that is read from a path"):
        listrec.train("glb", support.make_small_dataset(), workdir=tmp_path, settings=settings)


def test_lists_rated_below_min_rating_are_stored_as_disliked(tmp_path):
    (tmp_path / "list_items.csv").write_text("list_id,item_id\na,1\nb,2\nc,3\n")
    (tmp_path / "user_lists.csv").write_text("user_id,list_id,rating\nann,a,5\nann,b,2\nbob,b,4\n")
    run = support.train_run("glb", tmp_path, tmp_path / ".run", data__min_rating=3)
    artifact = run_directory.load_finished_artifact(run.workdir)
    assert artifact.disliked_lists.toarray().tolist() == [[0, 1, 0], [0, 0, 0]]
    assert run.recommend("ann").list_id.tolist() == ["c"]


class AdamModelState(typing.NamedTuple):
    params: dict
    optimizer_state: optax.OptState


@dataclasses.dataclass(frozen=True, eq=False)
class AdamModel(listrec.Model):
    """Fits a bias for each list to its popularity, with a nested state."""

    step_size: float

    name = "adam_model"

    def init(self, key):
        params = {"biases": jnp.zeros((self.data.list_count, 1))}
        return AdamModelState(params, optax.adam(self.step_size).init(params))

    def advance(self, key, state):
        gradients = {"biases": state.params["biases"] - self.data.popularity[:, None]}
        updates, optimizer_state = optax.adam(self.step_size).update(gradients, state.optimizer_state)
        return AdamModelState(optax.apply_updates(state.params, updates), optimizer_state), {}

    def score(self, state, histories):
        return listrec.Scores(queries=np.ones((len(histories), 1), np.float32), table=state.params["biases"])


@pytest.fixture
def adam_config(monkeypatch):
    monkeypatch.setitem(registry.REGISTRY, AdamModel.name, AdamModel)
    config = support.make_config("default", train__rounds=3)
    config.model.update(name=AdamModel.name, step_size=0.5)
    return config


def test_plugin_with_an_optax_state_resumes(adam_config, tmp_path):
    listrec.train(adam_config, support.make_small_dataset(), workdir=tmp_path / "uninterrupted")
    assert train_with_interruptions(adam_config, tmp_path / "interrupted") >= 5
    assert load_result(tmp_path / "interrupted") == load_result(tmp_path / "uninterrupted")
    state = run_directory.load_finished_artifact(tmp_path / "interrupted").state
    assert isinstance(state.optimizer_state[0], optax.ScaleByAdamState)


def test_diverged_plugin_is_not_saved(adam_config, tmp_path):
    adam_config.model.step_size = 1e39  # It overflows float32.
    with np.errstate(over="ignore"), pytest.raises(ListrecError, match=r"diverged.*params\.biases"):
        listrec.train(adam_config, support.make_small_dataset(), workdir=tmp_path)
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train.checkpoint_seconds", "inf", "must be finite"),
        ("train.least_gain", "nan", "must be finite"),
        ("train.rounds", 0, "at least 1"),
        ("train.rounds", None, "got None"),
        ("train.rounds", 1.5, "got 1.5"),
        ("eval.ks", "1000000000", "at most"),
        ("eval.ks", (10, 2.5), "got"),
        ("eval.ks", (), "at least one"),
        ("eval.overlap", 2, "at most 1"),
        ("eval.candidates", "colt", "did you mean 'cold'"),
        ("seed", -1, "at least 0"),
        ("data.generated.users", 0, "at least 1"),
        ("hosts.coordinator", "localhost", "ADDRESS:PORT"),
    ],
)
def test_invalid_setting_is_rejected_before_data_is_read(tmp_path, key, value, message):
    with pytest.raises(ListrecError, match=f"{key}.*{message}"):
        listrec.train("glb", tmp_path / "missing", workdir=tmp_path / "run", settings={key: value})
    assert not list(tmp_path.iterdir())


def test_interrupted_blend_has_the_same_result(tmp_path):
    config = support.make_config("blend", train__rounds=2, train__checkpoint_seconds=0)
    assert len(listrec.train(config, support.make_small_dataset(), workdir=tmp_path / "whole").params) > 1
    train_with_interruptions(config, tmp_path / "interrupted")
    assert load_result(tmp_path / "interrupted") == load_result(tmp_path / "whole")


def test_list_attributes_are_read_from_a_path_and_saved_in_the_config(tmp_path):
    tables = support.make_small_tables()
    for name, table in (tables | {"lists": tables["lists"].assign(genre="sf", language="en")}).items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    run = support.train_run("glb", tmp_path, tmp_path / "run", data__list_attributes="genre, language")
    assert len(run.recommend("u001", where={"language": "en"})) == 10
    assert listrec.load_config(run.workdir / "config.json").data.list_attributes == ("genre", "language")
    with pytest.raises(ListrecError, match="applies only to data that is read from a path"):
        support.train_run(
            "glb", support.make_small_dataset(), tmp_path / "other", data__list_attributes=["a"]
        )
