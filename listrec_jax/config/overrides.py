"""Assigns a setting by its dotted key, and parses text as the type of that setting."""

from collections.abc import Mapping
from typing import Any

from absl import flags
from ml_collections import ConfigDict

from listrec_jax.config.sections import flatten_config, get_section, make_default_config
from listrec_jax.errors import ListrecError, make_unknown_name_error

_PARSERS: dict[type, flags.ArgumentParser[Any]] = {
    bool: flags.BooleanParser(),
    int: flags.IntegerParser(),
    float: flags.FloatParser(),
}
_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    tuple: "a sequence such as 10,20",
}
_TEXT_SEQUENCE_KEYS = (
    "data.list_attributes",
    "data.item_attributes",
    "data.user_attributes",
    "data.context",
    "data.split_times",
    "model.without_follows",
)
_OPTIONAL_KEYS = {key for key, value in flatten_config(make_default_config()) if value is None}


def expand_key(config: ConfigDict, key: str) -> list[str]:
    """Returns the existing keys that `key` sets: itself, and the same key of each member of a blend."""
    labels = config.get("model", {}).get("members", ())
    keys = [key] if key == "model.name" else [key, *(f"model.members.{label}.{key}" for label in labels)]
    existing_keys = dict(flatten_config(config))
    return [key for key in keys if key in existing_keys]


def assign_setting(config: ConfigDict, key: str, value: Any) -> None:
    # The keys of data.names are not declared.
    if key == "data.names" and isinstance(value, Mapping):
        config.data.names.update(value)
        return
    if key.startswith("data.names."):
        config.data.names[key.removeprefix("data.names.")] = value
        return
    current_values = dict(flatten_config(config))
    if key not in current_values:
        raise make_unknown_name_error("setting", key, current_values)
    section_key, _, name = key.rpartition(".")
    section = get_section(config, section_key)
    value_type = section.get_type(name)
    is_optional = current_values[key] is None or key in _OPTIONAL_KEYS
    if is_optional and (value is None or (isinstance(value, str) and value == "None")):
        section[name] = None
        return
    if key in _TEXT_SEQUENCE_KEYS:
        section[name] = _parse_names(value, key)
        return
    try:
        section[name] = _parse_value(value, value_type, current_values[key])
    except (ValueError, TypeError) as error:
        expected = _TYPE_DESCRIPTIONS.get(value_type, f"a {value_type.__name__}")
        raise ListrecError(f"the setting {key} must be {expected}, got {value!r}") from error


def _parse_names(value: object, key: str) -> tuple[str, ...]:
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise ListrecError(f"the setting {key} must be strings, separated by commas, got {value!r}")
    return tuple(filter(None, names))


def _parse_value(value: Any, value_type: type, current_value: Any = None) -> object:
    """Returns `value` as `value_type`. The elements of a tuple get the type of those in `current_value`."""
    if value is None:
        raise TypeError("the setting is not optional")
    if value_type is tuple:
        elements = value.strip("()[], ").split(",") if isinstance(value, str) else value
        element_type = type(current_value[0]) if current_value else int
        return tuple(_parse_value(element, element_type) for element in elements)
    if value_type in _PARSERS:
        return _PARSERS[value_type].parse(str(value).strip())
    return str(value) if value_type is str else value
