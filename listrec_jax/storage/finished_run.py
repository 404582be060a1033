"""A finished run with its record: what `evaluate`, `publish` and a later run need besides the artifact."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from listrec_jax._internal.buckets import Location
from listrec_jax.data.dataset import Catalog, TableRows
from listrec_jax.data.features import Attributes
from listrec_jax.storage import atomic, checkpoints
from listrec_jax.storage.artifact import ModelArtifact, decode_strings, encode_strings
from listrec_jax.storage.lineage import Lineage
from listrec_jax.storage.log.entries import ModelVersion
from listrec_jax.storage.log.reconciliation import Tables
from listrec_jax.storage.migrations.table_rows import infer_table_rows
from listrec_jax.storage.run_directory import RunDirectory, check_finished, report_location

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
    """The n test ratings or clicks and their predictions, from before any refit, sorted by user and item."""

    users: np.ndarray  # [n] user indices
    items: np.ndarray  # [n] item indices
    times: np.ndarray | None  # [n] seconds
    ratings: np.ndarray  # [n]
    model_ratings: np.ndarray  # [n]
    baseline_ratings: np.ndarray  # [n] predicted from the biases
    context: Attributes | None = None


type Holdout = RankingHoldout | RatingHoldout


@dataclasses.dataclass(frozen=True, eq=False)
class RunRecord:
    """The content of checkpoints/record."""

    lineage: Lineage
    table_rows: Mapping[str, TableRows]  # by kind
    holdout: Holdout | None = None  # None if the run has no test split.
    item_texts: pa.Array | None = None  # [items] with which `publish` can fit the run's model again


@dataclasses.dataclass(frozen=True, eq=False)
class FinishedRun:
    directory: RunDirectory
    artifact: ModelArtifact
    record: RunRecord

    @classmethod
    def load(cls, location: Location) -> Self:
        """Verifies and returns the run in the run directory `location`."""
        check_finished(location)
        directory = RunDirectory.open(location)
        with report_location(directory.path, location):
            return cls.from_artifact(directory, directory.load_artifact())

    @classmethod
    def from_artifact(cls, directory: RunDirectory, artifact: ModelArtifact) -> Self:
        if RECORD_METRICS_KEY in artifact.metrics or directory.record_checkpoint.exists():
            return cls(directory, artifact, _load_record(directory, artifact.catalog))
        return cls(directory, artifact, RunRecord(Lineage(), infer_table_rows(artifact.catalog, None)))

    def get_tables(self, version: int) -> Tables:
        """Returns what the run's tables state, as the version `version` of a live directory."""
        artifact = self.artifact
        return Tables(
            ModelVersion(version, artifact.export),
            self.record.table_rows,
            artifact.catalog,
            artifact.data.item_positions,
        )


def _load_record(directory: RunDirectory, catalog: Catalog) -> RunRecord:
    tree = checkpoints.load_checkpoint(directory.record_checkpoint).tree
    lineage = Lineage(tree["lineage"]["past_follows"], tree["lineage"]["past_consumed"])
    holdout = tree["holdout"] and (RatingHoldout if "ratings" in tree["holdout"] else RankingHoldout)(
        **tree["holdout"]
    )
    if "table_rows" not in tree:
        return RunRecord(lineage, infer_table_rows(catalog, tree["lineage"]), holdout)
    table_rows = {
        kind: TableRows(decode_strings(**rows["ids"]), rows["recommendable"])
        for kind, rows in tree["table_rows"].items()
    }
    return RunRecord(
        lineage, table_rows, holdout, tree["item_texts"] and decode_strings(**tree["item_texts"])
    )


def save_record(directory: RunDirectory, record: RunRecord) -> None:
    """Writes the record of an unfinished run. It replaces one that an interrupted attempt wrote."""
    tree = {
        "lineage": vars(record.lineage),
        "table_rows": {
            kind: {"ids": encode_strings(rows.ids), "recommendable": rows.recommendable}
            for kind, rows in record.table_rows.items()
        },
        "holdout": record.holdout and vars(record.holdout),
        "item_texts": None if record.item_texts is None else encode_strings(record.item_texts),
    }
    atomic.remove_path(directory.record_checkpoint)
    checkpoints.save_checkpoint(directory.record_checkpoint, checkpoints.Checkpoint(tree, {}))
