"""Loads a config by name or path."""

import copy
import os
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from listrec_jax._internal.buckets import BucketPath, Location, to_location
from listrec_jax._internal.paths import to_local_path
from listrec_jax.config.overrides import assign_setting, expand_key
from listrec_jax.config.sections import EvalConfig, flatten_config, make_default_config
from listrec_jax.data.tasks import TASKS
from listrec_jax.errors import ListrecError, make_unknown_name_error
from listrec_jax.models import registry
from listrec_jax.storage import files
from listrec_jax.storage.migrations import earlier_settings

type ConfigLike = str | os.PathLike[str] | ConfigDict
"""The name of a built-in config, a config file, or a loaded config."""

type Configs = Sequence[ConfigLike] | Mapping[str, ConfigLike]

type Settings = Mapping[str, Any] | None
"""Values that override those of a config, by dotted key."""

_PACKAGE = Path(__file__).parents[1]
# The directory is inside the package in a wheel, and beside it in a checkout.
CONFIG_DIRECTORY = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def list_config_names() -> list[str]:
    """Returns the names of the built-in configs."""
    return sorted(path.stem for path in CONFIG_DIRECTORY.glob("*.py"))


def load_config(config: ConfigLike, settings: Settings = None) -> ConfigDict:
    """Returns a new config, with `settings` applied.

    Args:
        config: a built-in config's name or a `.py` file, either with an optional `:variant`; a run's
            `config.json`; or a loaded config, which is copied.
        settings: values by dotted key. A string is parsed as the type of its setting.

    >>> load_config("lire:thesis", {"model.beta": 3}).model.dim
    10
    """
    loaded = copy.deepcopy(config) if isinstance(config, ConfigDict) else _load_file(os.fspath(config))
    settings = dict(settings or {})
    if "task" in settings:  # It determines which `model.` settings exist.
        assign_setting(loaded, "task", settings.pop("task"))
    _adapt_to_task(loaded)
    for key, value in settings.items():
        for full_key in expand_key(loaded, key) or [key]:
            assign_setting(loaded, full_key, value)
    return loaded


def load_labeled_configs(configs: Configs) -> dict[str, ConfigDict]:
    """Returns each config by its label, which is its key in a dict, or else its own label or file name."""
    if isinstance(configs, str | os.PathLike | ConfigDict):
        configs = [configs]
    by_label = configs if isinstance(configs, Mapping) else {get_label(config): config for config in configs}
    if not by_label or len(by_label) < len(configs):
        raise ListrecError(f"give at least one config, each with a label of its own; got {list(by_label)}")
    return {label: load_config(config) for label, config in by_label.items()}


def get_label(config: ConfigLike) -> str:
    """Returns the name of the config's model in tables and directory names."""
    if isinstance(config, ConfigDict):
        return config.label or config.model.get("name", "default")
    return Path(config).name.replace(".py", "")


def _adapt_to_task(config: ConfigDict) -> None:
    """Switches to the model that does `config.task`, with its defaults. Values that were changed are kept."""
    if (task := TASKS.get(config.get("task"))) is None:
        return
    if config.eval.select == EvalConfig.select:
        config.eval.select = task.default_metric
    name = config.model.get("name")
    if (task_model := registry.find_task_model(name, task) if name else name) == name:
        return
    original = _load_file(name)
    changes = {key: value for key, value in config.model.items() if value != original.model.get(key)}
    config.model = ConfigDict(registry.get_default_settings(task_model) | changes)
    for key, value in getattr(registry.get_model_class(task_model), "train_defaults", {}).items():
        if config.train[key] == original.train[key]:
            config.train[key] = value


def _load_file(specifier: str) -> ConfigDict:
    if specifier.endswith(".json") and isinstance(location := to_location(specifier, "config"), BucketPath):
        return _load_json_config(location)
    name, colon, variant = specifier.rpartition(":")
    if not (colon and variant.isidentifier()):
        name, variant = specifier, ""
    built_in_names = list_config_names()
    path = CONFIG_DIRECTORY / f"{name}.py" if name in built_in_names else to_local_path(name, "config")
    if not path.is_file():
        raise make_unknown_name_error(
            "config", name if path.stem in built_in_names else path.stem, built_in_names
        )
    try:
        return _load_json_config(path) if path.suffix == ".json" else _run_config_file(path, variant)
    except ListrecError:
        raise
    except Exception as error:  # A config file is the user's code, and can raise anything.
        raise ListrecError(f"the config {path} cannot be loaded: {error!r}") from error


def _run_config_file(path: Path, variant: str) -> ConfigDict:
    get_config = runpy.run_path(str(path))["get_config"]
    if variant and not get_config.__code__.co_argcount:
        raise ListrecError(f"{path.name} has no variants, so no {variant!r}")
    config = get_config(variant) if variant else get_config()
    if not isinstance(config, ConfigDict):
        raise ListrecError(f"get_config in {path} must return a ConfigDict, got {type(config).__name__}")
    return config


def _load_json_config(path: Location) -> ConfigDict:
    stored = files.read_json(path)
    model_settings = _convert_lists(stored.pop("model"))
    config = make_default_config()
    if (model_name := str(model_settings.get("name"))) in registry.REGISTRY:
        model_settings = registry.get_default_settings(model_name) | model_settings
    config.model = ConfigDict(model_settings)
    config.update({name: stored.pop(name) for name in list(stored) if name not in config})
    config = load_config(
        config, earlier_settings.upgrade_saved_settings(dict(flatten_config(stored)), Path(path))
    )
    if "members" in model_settings:  # The blend's own `train` section must not override theirs.
        config.model = ConfigDict(model_settings)
    return config


def _convert_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _convert_lists(child) for name, child in value.items()}
    return tuple(value) if isinstance(value, list) else value
