"""A finished run with its record: what `evaluate`, `publish` and a later run need besides the artifact."""

import dataclasses
from pathlib import Path
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from listrec_jax.storage import atomic, checkpoints
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.lineage import Lineage
from listrec_jax.storage.run_directory import RunDirectory, load_finished_artifact

RECORD_METRICS_KEY = "init_from"  # A run whose metrics have this key has stored a record.


@dataclasses.dataclass(frozen=True, eq=False)
class RankingHoldout:
    """The inputs and outputs of the test, from before any refit. n users were evaluated."""

    users: np.ndarray  # [n] user indices
    history_items: csr_array  # [n, items]
    history_lists: csr_array  # [n, lists]
    candidate_mask: np.ndarray  # [lists]
    held_out: csr_array  # [all users, items] if `holds_out_items`, and otherwise [all users, lists]
    holds_out_items: bool
    model_ranking: np.ndarray  # [n, k] list indices
    popularity_ranking: np.ndarray  # [n, k] list indices


@dataclasses.dataclass(frozen=True, eq=False)
class RatingHoldout:
    """The n test ratings and their predictions, from before any refit, sorted by user and item."""

    users: np.ndarray  # [n] user indices
    items: np.ndarray  # [n] item indices
    times: np.ndarray | None  # [n] seconds
    ratings: np.ndarray  # [n]
    model_ratings: np.ndarray  # [n]
    baseline_ratings: np.ndarray  # [n] predicted from the biases


type Holdout = RankingHoldout | RatingHoldout


@dataclasses.dataclass(frozen=True, eq=False)
class RunRecord:
    """The content of checkpoints/record."""

    lineage: Lineage
    holdout: Holdout | None = None  # None if the run has no test split.


@dataclasses.dataclass(frozen=True, eq=False)
class FinishedRun:
    directory: RunDirectory
    artifact: ModelArtifact
    record: RunRecord

    @classmethod
    def load(cls, path: Path) -> Self:
        """Verifies and returns the run in the run directory `path`."""
        directory, artifact = RunDirectory(path), load_finished_artifact(path)
        if RECORD_METRICS_KEY not in artifact.metrics:
            return cls(directory, artifact, RunRecord(Lineage.from_catalog(artifact.catalog)))
        return cls(directory, artifact, load_record(directory))

    @property
    def has_stored_record(self) -> bool:
        return self.directory.record_checkpoint.exists()


def load_record(directory: RunDirectory) -> RunRecord:
    tree = checkpoints.load_checkpoint(directory.record_checkpoint).tree
    lineage, fields = Lineage(**tree["lineage"]), tree["holdout"]
    if fields is None:
        return RunRecord(lineage)
    return RunRecord(lineage, (RatingHoldout if "ratings" in fields else RankingHoldout)(**fields))


def save_record(directory: RunDirectory, record: RunRecord) -> None:
    """Writes the record of an unfinished run. It replaces one that an interrupted attempt wrote."""
    tree = {"lineage": vars(record.lineage), "holdout": record.holdout and vars(record.holdout)}
    atomic.remove_path(directory.record_checkpoint)
    checkpoints.save_checkpoint(directory.record_checkpoint, checkpoints.Checkpoint(tree, {}))
