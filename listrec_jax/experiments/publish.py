"""The `publish` command: the quality gate, and then the switch of a live directory to a run."""

import collections
import dataclasses
import numbers
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from listrec_jax._internal.buckets import Location, to_location
from listrec_jax._internal.logs import logger
from listrec_jax.errors import ListrecError
from listrec_jax.experiments.gate import data, quality
from listrec_jax.experiments.gate.check import Check
from listrec_jax.experiments.unseen_pairs import MatchedRun
from listrec_jax.storage import live_directory, log_access
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.checkpoints import MANIFEST_FILENAME
from listrec_jax.storage.finished_run import FinishedRun
from listrec_jax.storage.live_directory import LiveDirectory, SourceRun
from listrec_jax.storage.log.entries import Field, LogState, Source
from listrec_jax.storage.log_access import use_store
from listrec_jax.storage.publisher import Publisher, open_publisher


@dataclasses.dataclass(frozen=True)
class Publication:
    """The result of `publish`.

    Attributes:
        version: The version that is now live.
        checks: The `name`, the `result` (passed, failed or skipped) and the `details` of each check.
    """

    version: int
    checks: pd.DataFrame


class _Limits(NamedTuple):
    max_shrinkage: float
    max_change: float
    significance: float


def publish(
    workdir: str | os.PathLike[str] | None = None,
    *,
    to: str | os.PathLike[str],
    force: bool = False,
    rollback: bool = False,
    max_shrinkage: float = 0.1,
    max_change: float = 0.2,
    significance: float = 0.025,
    store: str | None = None,
) -> Publication:
    """Makes a copy of a run the current model of a live directory, if the run passes the checks.

    The run's data is compared with the live model's. Its test results, from before any refit, are compared
    with the live model and with popularity (for ratings, the biases), on the pairs that neither has seen.

    Args:
        workdir: the run to publish, or a live directory with its edits.
        to: the live directory, which may be in a bucket. The first publication creates it.
        force: whether to publish a run that fails a check, or over a live model that cannot be loaded.
        rollback: whether to return to the previous model instead, without `workdir`.
        max_shrinkage: the fraction by which the recommendable lists, the users, the items or the rows of a
            table may be fewer than the live model's.
        max_change: the fraction of the live model's rows of a table that may be gone or changed.
        significance: the p-value of the two-sided paired test below which a worse run fails.
        store: the database of the log; see `load`. A new live directory gets its log there.

    Raises:
        ListrecError: if a check fails. The live model then stays, but what the run makes private is hidden.
    """
    limits = _Limits(max_shrinkage, max_change, significance)
    for name, value in limits._asdict().items():
        if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
            raise ListrecError(f"`{name}` must be between 0 and 1, got {value!r}")
    if not os.fspath(to):
        raise ListrecError("`to` is empty; it must name the live directory")
    live_path = to_location(to, "to")
    if rollback == (workdir is not None):
        raise ListrecError("give either `workdir`, the run to publish, or `rollback`")
    if workdir is None:
        return Publication(_roll_back(live_path, store), _tabulate_checks([]))

    source_path = to_location(workdir, "workdir")
    with use_store(store):
        source = SourceRun.load(source_path)
    if Path(live_path.resolve()).is_relative_to(Path(source_path.resolve())):
        raise ListrecError(f"`to` ({to}) must be outside `workdir` ({workdir})")
    with use_store(store), open_publisher(live_path) as publisher:
        candidate, live = source.run, _load_live_run(publisher, force=force)
        task = candidate.artifact.catalog.task
        if live is not None and live.artifact.catalog.task is not task:
            raise ListrecError(
                f"{to} serves the task {live.artifact.catalog.task.name}, but {workdir} has {task.name}; "
                "publish it to another directory"
            )
        publisher.record_restrictions(source)
        is_live = (
            live is not None and _is_same_model(candidate, live) and not publisher.has_erased_users(live)
        )
        if is_live and not force:
            publisher.copy_entries(source.entries)
            logger.warning("the model of %s is already live, so only its edits were copied", workdir)
            return Publication(publisher.pointer.versions[0], _tabulate_checks([]))
        entries, new_entries = publisher.read_entries(), publisher.list_new_entries(source, live)
        checks = _run_checks(
            candidate,
            live,
            LogState.from_entries(entries),
            LogState.from_entries([*entries, *new_entries]),
            limits,
        )
        if not force and any(check.result == "failed" for check in checks):
            lines = [f"{workdir} was not published, because a check failed; `force` (--force) overrides it"]
            raise ListrecError("\n".join(lines + [f"  {': '.join(check)}" for check in checks]))
        version = publisher.publish_run(source, new_entries)
    deleted = {
        entry.subject
        for entry in set(new_entries) - set(entries)
        if entry.field == Field.DELETED and entry.restricts
    }
    for kind, count in collections.Counter(subject.kind for subject in deleted).items():
        logger.warning("%ss gone from the %ss table, counted as deleted: %s", kind, kind, f"{count:,}")
    return Publication(version, _tabulate_checks(checks))


def move_log(workdir: str | os.PathLike[str], *, store: str | None = None) -> None:
    """Moves the edits, events and erasures of a live directory or a run from SQLite to PostgreSQL.

    A process that has the directory open fails from then on, until it is restarted with `store`.

    Args:
        store: a `postgresql://` URL. The default is the environment variable `LISTREC_STORE`.
    """
    location = to_location(workdir, "workdir")
    live_directory.check_not_published_copy(location)
    with use_store(store):
        if (url := log_access.get_store_url()) is None:
            raise ListrecError("`store` (--store) must name the database")
        live_directory.open_log(location)
        log_access.move_to_database(location, url)


def _run_checks(
    candidate: FinishedRun, live: FinishedRun | None, state: LogState, next_state: LogState, limits: _Limits
) -> list[Check]:
    """Takes the state of the log before and after the publication."""
    artifact, checks = candidate.artifact, []
    matched = MatchedRun(live, artifact.catalog) if live else None
    if live is not None and matched is not None:
        counts = data.count_entities(artifact, _find_ignored(artifact, next_state))
        live_counts = data.count_entities(live.artifact, _find_ignored(live.artifact, state))
        checks.append(data.check_shrinkage(counts, live_counts, limits.max_shrinkage))
        checks.append(data.check_changes(artifact, matched, limits.max_change))
        if artifact.catalog.task.prediction == "rating":
            checks.append(data.check_rating_range(candidate, live))
    is_hidden = _find_ignored(artifact, next_state)
    return checks + quality.check_quality(
        candidate, matched, is_hidden=is_hidden, significance=limits.significance
    )


def _find_ignored(artifact: ModelArtifact, state: LogState) -> np.ndarray:
    """Returns [lists] whether each is deleted, or private by an edit. Neither is a fault of later tables."""
    catalog = artifact.catalog
    ignored_ids = [
        subject.id
        for subject, subject_state in state.items()
        if subject.kind == catalog.task.target
        and (
            subject_state.is_restricted(Field.DELETED)
            or subject_state.is_restricted(Field.RECOMMENDABLE, [Source.EDIT])
        )
    ]
    return np.asarray(pc.is_in(catalog.lists.ids, pa.array(ignored_ids, catalog.lists.ids.type)))


def _load_live_run(publisher: Publisher, *, force: bool) -> FinishedRun | None:
    try:
        return publisher.load_current_run()
    except ListrecError as error:
        if not force:
            raise ListrecError(
                f"the live model cannot be loaded: {error}. `force` (--force) replaces it"
            ) from error
        logger.warning("the live model cannot be loaded, so it is not compared: %s", error)
        return None


def _is_same_model(first: FinishedRun, second: FinishedRun) -> bool:
    """Compares the export times, and the manifests, which have the checksum of every array."""
    first_path, second_path = (run.directory.final_checkpoint / MANIFEST_FILENAME for run in (first, second))
    return (
        first.artifact.export == second.artifact.export
        and first_path.read_bytes() == second_path.read_bytes()
    )


def _tabulate_checks(checks: list[Check]) -> pd.DataFrame:
    return pd.DataFrame(checks, columns=list(Check._fields))


def _roll_back(live_path: Location, store: str | None) -> int:
    LiveDirectory(live_path).read_pointer()  # Raises before `open_publisher` would create the directory.
    with use_store(store), open_publisher(live_path) as publisher:
        return publisher.roll_back()
