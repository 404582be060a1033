"""Checks that an existing output directory holds the same experiment."""

from collections.abc import Mapping
from pathlib import Path

from ml_collections import ConfigDict

from listrec_jax.config import flatten_config, list_config_names, load_config, make_default_config
from listrec_jax.errors import ListrecError
from listrec_jax.models import registry
from listrec_jax.models.blend import Blend
from listrec_jax.storage.files import JsonObject
from listrec_jax.storage.migrations import earlier_settings

# These settings do not affect the result. The data is compared by its content.
_IGNORED_KEY_PREFIXES = (
    "label",
    "data.path",
    "data.name",
    "data.cache",
    "data.in_memory",
    "data.exported_at",
    "data.generated.",
    "hosts.",
    "report.",
    "train.checkpoint_seconds",
)


def get_resume_settings(config: ConfigDict | JsonObject) -> JsonObject:
    """Returns the settings that determine the result, by dotted key."""
    return {key: value for key, value in flatten_config(config) if not key.startswith(_IGNORED_KEY_PREFIXES)}


def check_same_data(
    directory: Path, saved: Mapping[str, str], requested: Mapping[str, str], saved_settings: JsonObject
) -> None:
    """Raises `ListrecError` if two data fingerprints differ."""
    unread_names = earlier_settings.list_unread_digests(saved_settings)
    requested = {
        table: digest for table, digest in requested.items() if table in saved or table not in unread_names
    }
    if tables := _list_changed_keys(saved, requested):
        raise ListrecError(
            f"{directory} holds a run with other data ({'; '.join(tables)}); choose another workdir"
        )


def get_resume_config(directory: Path, saved: JsonObject, config: ConfigDict) -> ConfigDict:
    """Returns the config with which to continue the experiment whose resume settings are `saved`.

    It is `config`, except that an experiment of an earlier release keeps the defaults that it started with.

    Raises:
        ListrecError: if `config` describes another experiment.
    """
    defaults = _get_default_settings(config.model.name)
    requested = get_resume_settings(config)
    original_defaults = {
        key: value
        for key, value in flatten_config(earlier_settings.read_defaults(saved, config.model.name))
        if saved.get(key, value) == value and key in requested and requested[key] == defaults.get(key)
    }
    config, saved = load_config(config, original_defaults), original_defaults | saved
    requested = get_resume_settings(config)
    saved = {key: defaults[key] for key in requested if key in defaults} | saved  # Keys added since.
    changes = [
        f"{key} was {saved.get(key)!r}, now {requested.get(key)!r}"
        for key in _list_changed_keys(saved, requested)
    ]
    if changes:
        raise ListrecError(
            f"{directory} holds a run with other settings ({'; '.join(changes)}); choose another workdir"
        )
    return config


def _get_default_settings(model_name: str) -> JsonObject:
    if model_name == Blend.name:
        return get_resume_settings(make_default_config())
    config = load_config(model_name) if model_name in list_config_names() else make_default_config()
    return get_resume_settings({"model": registry.get_default_settings(model_name)}) | get_resume_settings(
        config
    )


def _list_changed_keys(saved: Mapping[str, object], requested: Mapping[str, object]) -> list[str]:
    return [key for key in {**requested, **saved} if saved.get(key) != requested.get(key)]
