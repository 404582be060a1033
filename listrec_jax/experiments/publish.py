"""The `publish` command: the quality gate, and then the switch of a live directory to a run."""

import dataclasses
import numbers
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from listrec_jax._internal.logs import logger
from listrec_jax.data.id_matching import IndexMapping
from listrec_jax.errors import ListrecError
from listrec_jax.experiments import deleted_lists, gate
from listrec_jax.serving.request_ids import format_ids
from listrec_jax.storage import edit_merging, live_directory
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.checkpoints import MANIFEST_FILENAME
from listrec_jax.storage.finished_run import FinishedRun
from listrec_jax.storage.live_directory import LiveDirectory, Publisher
from listrec_jax.storage.run_directory import load_finished_artifact


@dataclasses.dataclass(frozen=True)
class Publication:
    """The result of `publish`.

    Attributes:
        version: The version that is now live.
        checks: The `name`, the `result` (passed, failed or skipped) and the `details` of each check.
    """

    version: int
    checks: pd.DataFrame


def publish(
    workdir: str | os.PathLike[str] | None = None,
    *,
    to: str | os.PathLike[str],
    force: bool = False,
    rollback: bool = False,
    max_shrinkage: float = 0.1,
    significance: float = 0.05,
) -> Publication:
    """Makes a copy of a run the current model of a live directory, if the run passes the checks.

    The run's test results, from before any refit, are compared with the live model and with popularity (for
    ratings, the biases), on the pairs that neither model has seen.

    Args:
        workdir: the run to publish.
        to: the live directory. The first publication creates it.
        force: whether to publish a run that fails a check, or over a live model that cannot be loaded.
        rollback: whether to return to the previous model instead, without `workdir`.
        max_shrinkage: the fraction by which the recommendable lists, the users, the items or the rows of a
            table may be fewer than the live model's.
        significance: the p-value of the two-sided paired t-test below which a worse run fails.

    Raises:
        ListrecError: if a check fails. The live model is then unchanged.
    """
    for name, value in (("max_shrinkage", max_shrinkage), ("significance", significance)):
        if not (isinstance(value, numbers.Real) and 0 <= value <= 1):
            raise ListrecError(f"`{name}` must be between 0 and 1, got {value!r}")
    if not os.fspath(to):
        raise ListrecError("`to` is empty; it must name the live directory")
    live_path = Path(to).expanduser()
    if rollback == (workdir is not None):
        raise ListrecError("give either `workdir`, the run to publish, or `rollback`")
    if workdir is None:
        return Publication(_roll_back(live_path), _tabulate_checks([]))

    candidate = FinishedRun.load(live_directory.resolve_run_path(Path(workdir)))
    if live_path.resolve().is_relative_to(Path(workdir).expanduser().resolve()):
        raise ListrecError(f"`to` ({to}) must be outside `workdir` ({workdir})")
    with live_directory.open_publisher(live_path) as publisher:
        live = _load_live_run(publisher, force=force)
        task = candidate.artifact.catalog.task
        # Stored edits name the task's targets.
        if live is not None and live.artifact.catalog.task is not task:
            raise ListrecError(
                f"{to} serves the task {live.artifact.catalog.task.name}, but {workdir} has {task.name}; "
                "publish it to another directory"
            )
        if live is not None and not force and _is_same_model(candidate, live):
            logger.warning("%s is already live, so nothing has changed", workdir)
            return Publication(publisher.live.read_current_version(), _tabulate_checks([]))
        deleted_ids = deleted_lists.read_deleted_ids(live_path)
        changes = deleted_lists.find_deletion_changes(candidate, live, deleted_ids)
        next_deleted_ids = frozenset(
            list_id for list_id in deleted_ids | changes.keys() if changes.get(list_id, True)
        )
        is_deleted = _find_ids(candidate.artifact, next_deleted_ids)

        checks = gate.check_quality(candidate, live, is_deleted=is_deleted, significance=significance)
        if live is not None:
            live_counts = gate.count_entities(live.artifact, _find_ids(live.artifact, deleted_ids))
            counts = gate.count_entities(candidate.artifact, is_deleted)
            checks.insert(0, gate.check_shrinkage(counts, live_counts, max_shrinkage))
        if not force and any(check.result == "failed" for check in checks):
            raise ListrecError(_describe_rejection(Path(workdir), candidate, checks))
        version = publisher.publish_run(candidate.directory.path, deleted=changes)
    if deleted_count := len(next_deleted_ids - deleted_ids):
        deleted_lists.log_deletions(task, deleted_count)
    return Publication(version, _tabulate_checks(checks))


def _load_live_run(publisher: Publisher, *, force: bool) -> FinishedRun | None:
    if publisher.current_run_path is None:
        return None
    try:
        return FinishedRun.load(publisher.current_run_path)
    except ListrecError as error:
        if not force:
            raise ListrecError(
                f"the live model cannot be loaded: {error}. `force` (--force) replaces it"
            ) from error
        logger.warning("the live model cannot be loaded, so it is not compared: %s", error)
        return None


def _is_same_model(first: FinishedRun, second: FinishedRun) -> bool:
    """Compares the manifests, which have the checksum of every array."""
    first_path, second_path = (run.directory.final_checkpoint / MANIFEST_FILENAME for run in (first, second))
    return first_path.read_bytes() == second_path.read_bytes()


def _find_ids(artifact: ModelArtifact, list_ids: frozenset[str]) -> np.ndarray:
    """Returns [lists] whether each list's id is in `list_ids`."""
    ids = artifact.catalog.lists.ids
    return np.asarray(pc.is_in(ids, pa.array(list(list_ids), ids.type)))


def _tabulate_checks(checks: list[gate.Check]) -> pd.DataFrame:
    return pd.DataFrame(checks, columns=list(gate.Check._fields))


def _describe_rejection(workdir: Path, candidate: FinishedRun, checks: list[gate.Check]) -> str:
    lines = [f"{workdir} was not published, because a check failed; `force` (--force) overrides it"]
    lines += [f"  {check.name}: {check.result}: {check.details}" for check in checks]
    has_lost_to_live = any(check[:2] == (gate.LIVE_MODEL, "failed") for check in checks)
    if has_lost_to_live and not candidate.artifact.metrics.get("init_from"):
        lines.append(
            "The run was tested without data that the live model has trained on. To hold out only newer "
            "pairs, set train.init_from to the live directory; train.warm_start=false trains from scratch."
        )
    return "\n".join(lines)


def _roll_back(live_path: Path) -> int:
    live = LiveDirectory(live_path)
    live.read_pointer()  # Raises before `open_publisher` would create the directory.
    with live_directory.open_publisher(live_path) as publisher:
        try:
            discarded = live.load_current_model().artifact
        except ListrecError:  # A damaged model is a reason to roll back.
            return publisher.roll_back()
        version = publisher.roll_back()
        _warn_of_private_lists(discarded, load_finished_artifact(live.get_run_path(version)), live)
    return version


def _warn_of_private_lists(discarded: ModelArtifact, restored: ModelArtifact, live: LiveDirectory) -> None:
    lists = restored.catalog.lists
    mapping = IndexMapping.from_vocabularies(discarded.catalog.lists, lists)
    was_private = mapping.map_table(~discarded.catalog.recommendable, np.zeros(len(lists), bool))
    is_hidden = _find_ids(restored, edit_merging.get_hidden_ids(live.edit_store.read_edits().edits))
    if list_ids := lists.ids.filter(was_private & restored.catalog.recommendable & ~is_hidden).to_pylist():
        logger.warning(
            "%s lists were private in the discarded model, but not in the restored one; withdraw them: %s",
            f"{len(list_ids):,}",
            format_ids(list_ids),
        )
