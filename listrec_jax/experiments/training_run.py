"""Starts, resumes or loads the run in a directory."""

import contextlib
import dataclasses
from pathlib import Path

from ml_collections import ConfigDict

from listrec_jax._internal import distributed
from listrec_jax._internal.buckets import to_location
from listrec_jax.data.dataset import Dataset
from listrec_jax.experiments import inputs, resuming, updating
from listrec_jax.experiments.trainer import Trainer
from listrec_jax.serving.recommender import Recommender
from listrec_jax.storage import atomic, files, mirror, run_directory
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.output_directory import check_output_directory
from listrec_jax.storage.run_directory import RunDirectory, RunHeader
from listrec_jax.storage.sqlite_log import SqliteLog


def complete_run(config: ConfigDict, dataset: Dataset, workdir: Path) -> Recommender:
    """Returns the result of `complete_artifact`, ready for requests."""
    artifact = complete_artifact(config, dataset, workdir)
    location = mirror.get_location(workdir)
    return Recommender(artifact, location)


def complete_artifact(config: ConfigDict, dataset: Dataset, workdir: Path) -> ModelArtifact:
    """Starts, resumes or loads the run in `workdir`. All hosts call it, and only the leader writes."""
    inputs.list_suitable_members(config, dataset)
    directory, is_leader = RunDirectory(workdir), distributed.is_leader()
    if is_leader:
        _check_directory(directory)
    lock = run_directory.lock_directory(workdir) if is_leader else contextlib.nullcontext()
    with lock:
        if is_leader:
            _initialize_directory(directory, config, dataset)
        mirror.share_with_hosts()
        saved_settings = resuming.get_resume_settings(directory.read_config())
        resuming.check_same_data(workdir, directory.read_header().data, dataset.fingerprint, saved_settings)
        config = resuming.get_resume_config(workdir, saved_settings, config)
        if is_leader and not directory.final_checkpoint.exists():
            _start_training(directory, config, dataset)
        mirror.share_with_hosts()
        if directory.final_checkpoint.exists():
            artifact = directory.load_artifact()
        else:
            artifact = Trainer.from_config(directory, config, dataset).train_artifact()
        if is_leader and not directory.read_header().finished:
            _finalize_directory(directory, config, dataset, artifact)
        mirror.upload_changes()
        distributed.wait_for_hosts()
    return artifact


def _check_directory(directory: RunDirectory) -> None:
    """Raises `ListrecError` unless the directory is new or empty, or has a valid header."""
    if (directory.path / run_directory.HEADER_FILENAME).exists():
        directory.read_header()
    else:
        check_output_directory(directory.path)


def _initialize_directory(directory: RunDirectory, config: ConfigDict, dataset: Dataset) -> None:
    """Writes the header and the config. Until the first checkpoint, other settings can replace the config."""
    if not (directory.path / run_directory.HEADER_FILENAME).exists():
        directory.write_header(RunHeader(dataset.fingerprint, export=dataset.export))
        mirror.upload_changes()  # The header marks the directory as a run's.
    header = directory.read_header()
    if not (header.finished or directory.has_checkpoint()) and header.data == dataset.fingerprint:
        directory.write_config(config.to_dict())
        if dataset.export.is_exact:
            directory.write_header(dataclasses.replace(header, export=dataset.export))
        for path in (directory.parent_run.path, SqliteLog(directory.path).path):
            atomic.remove_path(path)
        if config.train.init_from:
            updating.copy_parent_run(
                to_location(config.train.init_from, "train.init_from"), directory, dataset.catalog.task
            )


def _start_training(directory: RunDirectory, config: ConfigDict, dataset: Dataset) -> None:
    """Sets the current format. A run that resumes keeps the export time of its first attempt."""
    export = directory.read_header().export
    if config.train.init_from:
        updating.record_tables(directory, dataclasses.replace(dataset, export=export))
    directory.write_header(
        RunHeader(dataset.fingerprint, export=export, needs_log=bool(config.train.init_from))
    )


def _finalize_directory(
    directory: RunDirectory, config: ConfigDict, dataset: Dataset, artifact: ModelArtifact
) -> None:
    files.write_json(directory.path / run_directory.METRICS_FILENAME, artifact.metrics)
    if config.report.enabled:
        from listrec_jax.reporting import report

        report.write_run_report(directory.path, config, dataset, artifact)
    directory.remove_round_checkpoints()
    atomic.remove_path(directory.parent_run.path)
    directory.write_header(dataclasses.replace(directory.read_header(), finished=True))
