"""Loads the configs of a comparison, and checks that their results are comparable."""

from collections.abc import Iterable

from ml_collections import ConfigDict

from listrec_jax.config import (
    check_training_config,
    flatten_config,
    load_config,
    make_default_config,
)
from listrec_jax.config.loading import Configs, load_labeled_configs
from listrec_jax.config.overrides import expand_key
from listrec_jax.errors import ListrecError
from listrec_jax.experiments import inputs, search, workdirs
from listrec_jax.storage.files import JsonObject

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
    loaded = load_labeled_configs(configs)
    if len({workdirs.to_directory_name(label).lower() for label in loaded}) < len(loaded):
        raise ListrecError(f"give each config a label of its own; got {list(loaded)}")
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
    _check_comparable([inputs.record_data_source(config, data) for config in loaded.values()])
    return loaded


def _apply_settings(configs: dict[str, ConfigDict], settings: JsonObject) -> dict[str, ConfigDict]:
    """Applies `settings` to every config, but skips a `model.` setting that only other configs have."""
    if "seed" in settings:
        raise ListrecError("a comparison takes seeds, not the setting seed")
    if "task" in settings:  # It determines which `model.` settings each config has.
        configs = {
            label: load_config(config, {"task": settings["task"]}) for label, config in configs.items()
        }
    model_keys = [key for key in settings if key.startswith("model.")]
    known_keys = {key for key in model_keys for config in configs.values() if expand_key(config, key)}
    return {
        label: load_config(
            config,
            {
                key: value
                for key, value in settings.items()
                if key not in known_keys or expand_key(config, key)
            },
        )
        for label, config in configs.items()
    }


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
