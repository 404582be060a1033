"""Random nightly operation of a live directory, against dictionaries that state what the manual promises."""

import copy
import dataclasses
import datetime
import itertools
import os
import pickle
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import hypothesis
import pandas as pd
import pytest
import support
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import listrec_jax as listrec
from listrec_jax.experiments import publish
from listrec_jax.experiments.gate.check import Check
from listrec_jax.storage.log_store import RemoteLogStore

SUBJECTS = [("list", "a"), ("list", "b"), ("item", "x")]
CONTENTS = {"a": "xyz", "b": "xz", "c": "xyz"}
FLAGS = st.sampled_from([True, False, None])
TITLES = st.sampled_from(["one", "two", "three"])


@dataclasses.dataclass
class Export:
    rows: dict  # By subject, its title and its flag. A subject that is absent has no row.
    step: int
    exported_at: str

    def make_dataset(self):
        def make_table(kind, other_ids):
            rows = [(key[1], *row) for key, row in self.rows.items() if key[0] == kind]
            rows += [(other_id, "constant", None) for other_id in other_ids]
            table = pd.DataFrame(rows, columns=[f"{kind}_id", "title", "recommendable"])
            return table.dropna(axis=1, how="all")

        pairs = [(list_id, item_id) for list_id, item_ids in CONTENTS.items() for item_id in item_ids]
        return listrec.from_frames(
            list_items=pd.DataFrame(pairs, columns=["list_id", "item_id"]),
            user_items={"user_id": ["ann", "bob", "bob"], "item_id": list("xyz"), "rating": [1, 2, 3]},
            lists=make_table("list", "c"),
            items=make_table("item", "yz"),
        )


@dataclasses.dataclass
class Run:
    workdir: Path
    export: Export
    inherited: dict  # The restrictions that the live directory had when training began.


class NightlyOperation(RuleBasedStateMachine):
    task = "recommend_lists"
    bucket = create_database = None  # If set, the live directory or its log is remote.
    exports, runs = Bundle("exports"), Bundle("runs")

    def __init__(self):
        super().__init__()
        self.directory, self.steps = Path(tempfile.mkdtemp()), itertools.count()
        self.live = f"{self.bucket}/{self.directory.name}" if self.bucket else self.directory / "live"
        self.environment = mock.patch.dict(
            os.environ, {"LISTREC_STORE": self.create_database()} if self.create_database else {}
        )
        self.environment.start()
        self.rows = dict.fromkeys(SUBJECTS, ("one", True))
        self.restrictions = {}  # By subject and cause, the step of a restriction that nothing has lifted.
        self.lift_steps = {}  # Likewise, of the latest statement that may lift one.
        self.possibly_hidden = set()  # Subjects and causes that no edit has lifted since they were stated.
        self.titles = {}  # By subject, the step and the value of an edit that no tables have changed.
        self.versions = []  # The exports of the retained versions, the current one last.

    def teardown(self):
        self.environment.stop()
        shutil.rmtree(self.directory)

    def make_path(self):
        return self.directory / str(next(self.steps))

    def add_restriction(self, key, step):
        self.possibly_hidden.add(key)
        if step > self.lift_steps.get(key, -1):
            self.restrictions[key] = max(step, self.restrictions.get(key, step))

    def lift_restriction(self, key, step):
        self.lift_steps[key] = max(step, self.lift_steps.get(key, step))
        if self.restrictions.get(key, step) < step:
            del self.restrictions[key]

    def record_private_rows(self, export):
        for subject, (_, flag) in export.rows.items():
            if flag is False:
                self.add_restriction((subject, "private"), export.step)

    def record_published_tables(self, export):
        previous = self.versions[-1]
        self.record_private_rows(export)
        for subject in SUBJECTS:
            title, flag = export.rows.get(subject, (None, None))
            if subject in export.rows:
                self.lift_restriction((subject, "deleted"), export.step)
            elif subject in previous.rows and export.step >= previous.step:
                self.add_restriction((subject, "deleted"), export.step)
            if flag:
                self.lift_restriction((subject, "private"), export.step)
            if (subject, "deleted") in self.restrictions:  # Publishing removes the edits of a deleted list.
                self.titles.pop(subject, None)
            step, edited_title = self.titles.get(subject, (export.step, None))
            has_changed = title == edited_title or title != previous.rows.get(subject, (None,))[0]
            if title and has_changed and export.step > max(step, previous.step):
                del self.titles[subject]
                assert self.get_title(listrec.load(self.live), subject) == title
        self.versions = [*self.versions[-2:], export]

    @initialize(target=exports)
    def publish_first_run(self):
        export = self.export_tables()
        listrec.publish(self.train_run(export, is_update=False).workdir, to=self.live)
        self.versions, self.reader = [export], listrec.load(self.live)
        return export

    @rule(target=exports, subject=st.sampled_from(SUBJECTS), title=TITLES | st.none(), flag=FLAGS)
    def export_changed_row(self, subject, title, flag):
        self.rows[subject] = title, flag
        return self.export_tables()

    @rule(target=exports, subject=st.sampled_from(SUBJECTS))
    def export_without_row(self, subject):
        self.rows.pop(subject, None)
        return self.export_tables()

    def export_tables(self):
        return Export(
            copy.deepcopy(self.rows), next(self.steps), datetime.datetime.now(datetime.UTC).isoformat()
        )

    @rule(target=runs, export=exports, is_update=st.booleans())
    def train_run(self, export, is_update):
        changes = {"train__init_from": self.live} if is_update else {}
        name = "list_knn" if self.task == "predict_ratings" else "glb"
        workdir = self.make_path()
        run = support.train_run(
            name,
            export.make_dataset(),
            workdir,
            task=self.task,
            data__exported_at=export.exported_at,
            **changes,
        )
        if not is_update:
            return Run(workdir, export, {})
        for (subject, cause), step in self.restrictions.items():
            _, flag = export.rows.get(subject, (None, None))
            is_stated = {"private": flag, "deleted": subject in export.rows, "withdrawn": False}[cause]
            assert (is_stated and export.step > step) or not self.is_visible(run, subject)
        missing_rows = {(subject, "deleted") for subject in SUBJECTS if subject not in export.rows}
        return Run(workdir, export, self.possibly_hidden | missing_rows)

    @rule(run=runs, is_copy=st.booleans())
    def publish_run(self, run, is_copy):
        workdir = (
            shutil.copytree(run.workdir, self.make_path(), copy_function=shutil.copy)
            if is_copy
            else run.workdir
        )
        listrec.publish(workdir, to=self.live, force=True)
        self.possibly_hidden |= set(run.inherited)
        self.record_published_tables(run.export)

    @rule(export=exports, is_update=st.booleans())
    def run_night(self, export, is_update):
        self.publish_run(self.train_run(export, is_update), is_copy=False)

    @rule(run=runs)
    def reject_run(self, run):
        with (
            mock.patch.object(publish, "_run_checks", return_value=[Check("any", "failed", "")]),
            mock.patch.object(publish, "_is_same_model", return_value=False),
            pytest.raises(listrec.ListrecError, match="not published"),
        ):
            listrec.publish(run.workdir, to=self.live)
        self.possibly_hidden |= set(run.inherited)
        self.record_private_rows(run.export)

    @precondition(lambda self: len(self.versions) > 1)
    @rule()
    def roll_back(self):
        listrec.publish(to=self.live, rollback=True)
        self.versions.pop()

    @precondition(lambda self: not (self.bucket or self.create_database))
    @rule(is_published=st.booleans())
    def move_live_directory(self, is_published):
        target = self.make_path()
        if is_published:
            listrec.publish(self.live, to=target, force=True)
            self.versions = self.versions[-1:]
        else:
            shutil.copytree(self.live, target, copy_function=shutil.copy)
        self.live, self.reader = target, listrec.load(target)

    @precondition(lambda self: self.task == "recommend_lists")
    @rule(subject=st.sampled_from(SUBJECTS[:2]), title=TITLES)
    def edit_title(self, subject, title):
        listrec.load(self.live).add_lists(titles={subject[1]: title})
        self.titles[subject] = next(self.steps), title

    @rule(subject=st.sampled_from(SUBJECTS[:2]), flag=st.booleans())
    def edit_flag(self, subject, flag):
        self.reader.add_lists(recommendable={subject[1]: flag})
        (self.lift_restriction if flag else self.add_restriction)((subject, "private"), next(self.steps))
        self.possibly_hidden -= {(subject, "private")} if flag else set()

    @rule(subject=st.sampled_from(SUBJECTS))
    def withdraw_subject(self, subject):
        self.reader.withdraw(**{f"{subject[0]}s": subject[1]})
        self.add_restriction((subject, "withdrawn"), next(self.steps))

    @rule(subject=st.sampled_from(SUBJECTS))
    def restore_subject(self, subject):
        self.reader.restore(**{f"{subject[0]}s": subject[1]})
        for key in ((subject, "withdrawn"), (subject, "deleted")):
            self.lift_restriction(key, next(self.steps))
            self.possibly_hidden.discard(key)

    def is_visible(self, run, subject):
        vocabulary, is_hidden = run._get_snapshot().catalog.get_restrictions(subject[0])
        return subject[1] in vocabulary.index and not is_hidden[vocabulary.index[subject[1]]]

    def get_title(self, run, subject):
        return run.lists.set_index("list_id").title[subject[1]]

    @invariant()
    def check_promises(self):
        hidden = {subject for subject, _ in self.restrictions}
        assert not any(self.is_visible(self.reader, subject) for subject in hidden)  # With its older model.
        self.reader.reload()
        for run in (self.reader, listrec.load(self.live), pickle.loads(pickle.dumps(self.reader))):
            assert not any(self.is_visible(run, subject) for subject in hidden)
            for subject, (_, title) in self.titles.items():
                assert self.get_title(run, subject) == title
            for subject in set(SUBJECTS) - {subject for subject, _ in self.possibly_hidden}:
                is_hidden_by_tables = self.versions[-1].rows.get(subject, (None, False))[1] is False
                is_unused = self.task == "predict_ratings" and subject[0] == "list"
                assert is_hidden_by_tables or is_unused or self.is_visible(run, subject)


@pytest.mark.parametrize(
    ("task", "example_count"),
    [("recommend_lists", 8), ("recommend_items", 2), ("complete_lists", 2), ("predict_ratings", 2)],
)
def test_log_keeps_its_promises(task, example_count):
    run_machine(example_count, task=task)


@pytest.mark.xdist_group("servers")
@pytest.mark.parametrize("backend", ["postgresql", "bucket"])
def test_remote_log_keeps_its_promises(backend, request, monkeypatch):
    """The reader asks the store on every request, as it would a second later."""
    monkeypatch.setattr(RemoteLogStore, "is_unchanged", lambda *_, **__: False)
    server = request.getfixturevalue(backend)
    run_machine(
        4, **{"bucket": server} if backend == "bucket" else {"create_database": server.create_database}
    )


def run_machine(example_count, **attributes):
    settings = hypothesis.settings(
        max_examples=example_count * int(os.environ.get("LISTREC_EXAMPLE_FACTOR", 1)),
        stateful_step_count=30,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    run_state_machine_as_test(type("Machine", (NightlyOperation,), attributes), settings=settings)
