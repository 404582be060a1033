"""Loads the configs of a comparison, and checks that their results are comparable."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from listrec_jax.config import (
    ConfigLike,
    check_training_config,
    flatten_config,
    load_config,
    make_default_config,
)
from listrec_jax.errors import ListrecError
from listrec_jax.experiments import inputs, search, workdirs
from listrec_jax.storage.files import JsonObject

type Configs = Sequence[ConfigLike] | Mapping[str, ConfigLike]

_PER_MODEL_EVAL_KEYS = ("eval.select", "eval.slices")


def load_members(config: ConfigDict) -> dict[str, ConfigDict]:
    """Returns the configs of `config.compare`, a list of (label, config, settings).

    Later sources override earlier ones: the member's config, the values that `config` changes from the
    defaults, and the member's settings.
    """
    default_config = make_default_config()
    defaults = dict(flatten_config(default_config))
    common_settings = {
        key: value
        for key, value in flatten_config(config)
        if key.partition(".")[0] in default_config and value != defaults.get(key)
    }
    members = {label: load_config(member) for label, member, _ in config.compare}
    if len(members) < len(config.compare):
        raise ListrecError("each entry of compare needs a label of its own")
    members = _apply_settings(members, common_settings)
    return {label: load_config(members[label], own_settings) for label, _, own_settings in config.compare}


def list_fixed_keys(config: ConfigDict, configs: Iterable[ConfigDict], settings: JsonObject) -> set[str]:
    """Returns the settings that tuning leaves alone: those given, and those changed in a config of the model.

    So a comparison of three dimensions still compares them, even if one is the default.
    """
    same_model = (other for other in configs if other.model.name == config.model.name)
    return set(settings).union(*map(search.list_changed_settings, same_model))


def load_configs(configs: Configs, settings: JsonObject, data: inputs.DataLike) -> dict[str, ConfigDict]:
    """Returns the validated config of each label."""
    if isinstance(configs, str | os.PathLike | ConfigDict):
        configs = [configs]
    by_label = configs if isinstance(configs, Mapping) else {_get_label(config): config for config in configs}
    directory_names = {workdirs.to_directory_name(label).lower() for label in by_label}
    if not by_label or len(directory_names) < len(configs):
        raise ListrecError(f"give at least one config, each with a label of its own; got {list(by_label)}")
    loaded = {label: load_config(config) for label, config in by_label.items()}
    has_set_metrics = any(config.eval.sets for config in loaded.values())
    loaded = _apply_settings(loaded, {"eval.sets": has_set_metrics} | settings | {"refit": False})
    for label, config in loaded.items():
        config.label = label
        check_training_config(config)
        if config.hosts.enabled:
            raise ListrecError("a comparison runs on one host, so hosts.enabled must be false")
        if config.train.init_from:
            raise ListrecError(
                "a comparison trains every model from scratch, so train.init_from must not be set"
            )
    loaded = {label: inputs.record_data_source(config, data) for label, config in loaded.items()}
    _check_comparable(list(loaded.values()))
    return loaded


def _get_label(config: ConfigLike) -> str:
    return (
        workdirs.get_label(config) if isinstance(config, ConfigDict) else Path(config).name.replace(".py", "")
    )


def _apply_settings(configs: dict[str, ConfigDict], settings: JsonObject) -> dict[str, ConfigDict]:
    """Applies `settings` to every config, but skips a `model.` setting that only other configs have."""
    if "seed" in settings:
        raise ListrecError("a comparison takes seeds, not the setting seed")
    if "task" in settings:  # It determines which `model.` settings each config has.
        configs = {
            label: load_config(config, {"task": settings["task"]}) for label, config in configs.items()
        }
    model_keys = {
        label: dict(flatten_config(config.model, "model.")).keys() for label, config in configs.items()
    }
    all_model_keys = set[str]().union(*model_keys.values())
    updated = {}
    for label, config in configs.items():
        skipped_keys = all_model_keys - set(model_keys[label])
        updated[label] = load_config(
            config, {key: settings[key] for key in settings if key not in skipped_keys}
        )
    return updated


def _check_comparable(configs: list[ConfigDict]) -> None:
    first, *others = (
        dict(flatten_config({"task": config.task, "data": config.data, "eval": config.eval}))
        for config in configs
    )
    for other in others:
        for key in first | other:
            if key not in _PER_MODEL_EVAL_KEYS and first.get(key) != other.get(key):
                raise ListrecError(
                    f"the configs differ in {key} ({first.get(key)!r} and {other.get(key)!r}), "
                    "so their metrics are not comparable"
                )
