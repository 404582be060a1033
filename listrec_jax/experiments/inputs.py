"""Loads and splits the data that a config names."""

import dataclasses
import os

from ml_collections import ConfigDict
from scipy.sparse import csr_array

from listrec_jax._internal import database_urls
from listrec_jax._internal.buckets import to_location
from listrec_jax.config import load_config
from listrec_jax.config.blends import get_blend_config, list_member_configs
from listrec_jax.config.sections import DataConfig
from listrec_jax.data import splits, synthetic, task_mapping
from listrec_jax.data.attributes import ATTRIBUTE_SETTINGS
from listrec_jax.data.dataset import Dataset
from listrec_jax.data.export_times import ExportTimes
from listrec_jax.data.readers import layouts
from listrec_jax.data.readers.columns import IGNORE_COLUMN
from listrec_jax.data.tasks import TASKS
from listrec_jax.errors import ListrecError, UnsupportedError
from listrec_jax.models import registry
from listrec_jax.models.base import Model

type DataLike = Dataset | str | os.PathLike[str] | None
"""A data set, a path to read, or None for the data that the config names."""

# Ignoring these settings would train on disliked pairs or serve private lists.
_RESTRICTING_COLUMNS = (
    "recommendable",
    "owner_id",
    "lists:recommendable",
    "items:recommendable",
    "lists:owner_id",
)
_READING_SETTINGS = (*ATTRIBUTE_SETTINGS.values(), "attribute_separator", "escape")


def is_demo(config: ConfigDict, data: DataLike) -> bool:
    """Returns whether neither `config` nor `data` names any data, so that synthetic data is generated."""
    return data is None and config.data.path is None and config.data.name is None


def record_data_source(config: ConfigDict, data: DataLike) -> ConfigDict:
    """Returns a copy of `config` that names the same data wherever it is saved and loaded again.

    A `Dataset` does not record how it was built, so its config only says that the data must be given again.
    A database's password is left out.
    """
    if isinstance(data, Dataset):
        return load_config(config, {"data.path": None, "data.name": None, "data.in_memory": True})
    if is_demo(config, data):
        return load_config(config)
    settings: dict[str, object] = {"data.in_memory": False}
    if data is not None:
        settings["data.name"] = None
    path = config.data.path if data is None else data
    if path is not None:
        if not isinstance(path, str | os.PathLike):
            raise ListrecError(
                f"data must be a Dataset or a path, got a {type(path).__name__}; use from_frames for tables"
            )
        if not os.fspath(path):
            raise ListrecError("data.path is empty")
        if database_urls.is_database_url(path):
            settings["data.path"] = database_urls.format_url(
                database_urls.parse_url(os.fspath(path), "data.path")
            )
        else:
            settings["data.path"] = str(to_location(path, "data.path").absolute())
    return load_config(config, settings)


def load_dataset(config: ConfigDict, data: DataLike = None) -> Dataset:
    """Returns the result of `read_dataset`, with its tables in the roles of `config.task`."""
    task = TASKS[config.task]
    if task.pair_table != "impressions" and not config.data.context:  # It is often the largest table.
        config = load_config(config, {"data.names.impressions": IGNORE_COLUMN})
    return task_mapping.map_dataset(read_dataset(config, data), task)


def read_dataset(config: ConfigDict, data: DataLike = None) -> Dataset:
    """Returns the data set that `data` names or, if it is None, that `config` names."""
    source = record_data_source(config, data).data
    if source.path is not None and database_urls.is_database_url(source.path):
        source.path = config.data.path if data is None else data  # It has the password.
    dataset = _read_source(source, data)
    if config.data.exported_at is None:
        return dataset
    return dataclasses.replace(dataset, export=ExportTimes.from_setting(config.data.exported_at))


def _read_source(source: ConfigDict, data: DataLike) -> Dataset:
    if source.path is not None:
        if source.name is not None:
            raise ListrecError(f"set data.path ({source.path!r}) or data.name ({source.name!r}), not both")
        return layouts.read(
            source.path,
            source.names.to_dict(),
            min_rating=source.min_rating,
            **{name: source[name] for name in _READING_SETTINGS},
        )
    if data is None and source.in_memory:
        raise ListrecError(
            "this config was saved by a run whose data was passed in Python, so it does not name that data; "
            "pass the data again or set data.path (data.in_memory=false selects synthetic data)"
        )
    _check_no_reading_options(source)
    if isinstance(data, Dataset):
        return data
    if source.name is not None:
        from listrec_jax.data.readers import tfds

        return tfds.download(source.name, source.cache)
    return synthetic.generate(**source.generated).dataset()


def make_split(config: ConfigDict, dataset: Dataset, unseen: csr_array | None = None) -> splits.Split:
    """Returns the split of `dataset` that `config` describes. If given, only `unseen` pairs are held out."""
    if config.eval.protocol == "thesis":
        return splits.make_thesis_split(dataset)
    settings = {name: config.data[name] for name in DataConfig.get_settings()}
    rule = DataConfig.from_mapping(settings).make_split_rule()
    return splits.split_dataset(
        dataset, seed=config.data.split_seed, rule=rule, cold=config.eval.candidates == "cold", unseen=unseen
    )


def list_missing_tables(model_class: type[Model], dataset: Dataset) -> list[str]:
    return [table for table in model_class.needs if not dataset.counts[table]]


def list_suitable_members(config: ConfigDict, dataset: Dataset) -> dict[str, ConfigDict]:
    """Returns the configs of the models that `config` trains on `dataset`.

    Raises:
        UnsupportedError: if one cannot do the task or needs an absent table, unless the config skips such.
    """
    members, errors = {}, []
    skipped_labels = get_blend_config(config).without_follows if splits.has_followers(dataset) else ()
    for label, member_config in list_member_configs(config).items():
        try:
            if label not in skipped_labels:
                _check_model_support(member_config.model.name, dataset)
                members[label] = member_config
        except UnsupportedError as error:
            if not get_blend_config(config).select_members:
                raise
            errors.append(str(error))
    if not members:
        raise UnsupportedError("; ".join([f"no member of {config.label} suits this data", *errors]))
    return members


def _check_model_support(name: str, dataset: Dataset) -> None:
    registry.check_task_support(name, dataset.catalog.task)
    if missing_tables := list_missing_tables(registry.get_model_class(name), dataset):
        raise UnsupportedError(f"{name} needs the table {missing_tables[0]}, which this data lacks")


def _check_no_reading_options(source: ConfigDict) -> None:
    keys = [f"data.names.{column}" for column in _RESTRICTING_COLUMNS if column in source.names]
    if source.min_rating is not None:
        keys.append("data.min_rating")
    keys += [f"data.{name}" for name in _READING_SETTINGS if source[name]]
    if keys:
        raise ListrecError(
            f"{keys[0]} applies only to data that is read from a path; "
            "pass the path as the data, or remove the setting and build the Dataset accordingly"
        )
