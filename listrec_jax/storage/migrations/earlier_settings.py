"""Interprets the settings that earlier releases saved. Settings are flat dicts, by dotted key."""

from pathlib import Path

from listrec_jax.data.dataset import FRIENDS_DIGEST, ITEM_TIMES_DIGEST
from listrec_jax.storage import files
from listrec_jax.storage.files import JsonObject

_DEFAULTS_PATH = Path(__file__).with_name("format_1_defaults.json")
_FORMAT_2_DEFAULTS = {"lire_plus": {"train": {"least_gain": 0.005}}}  # Only those that have changed.


def read_defaults(saved_settings: JsonObject, model_name: str) -> JsonObject:
    """Returns the `model` and `train` defaults of a built-in config in the release that saved the run."""
    defaults = files.read_json(_DEFAULTS_PATH) if is_format_1(saved_settings) else _FORMAT_2_DEFAULTS
    return defaults.get(model_name, {})


def is_format_1(saved_settings: JsonObject) -> bool:
    return "data.min_rating" not in saved_settings


def list_unread_digests(saved_settings: JsonObject) -> list[str]:
    """Returns the keys of `Dataset.fingerprint` for the columns that the run's release did not read."""
    names = [] if "data.escape" in saved_settings else [ITEM_TIMES_DIGEST]
    names += [] if "data.user_attributes" in saved_settings else [FRIENDS_DIGEST]
    return [*names, "descriptions"] if is_format_1(saved_settings) else names


def upgrade_saved_settings(saved_settings: JsonObject, path: Path) -> JsonObject:
    """Returns the settings that were read from `path`, with the meaning that they had for their run.

    A format 1 run saved `report.samples` as true for the synthetic demo and as false for other data. It did
    not record data that was passed as an argument.
    """
    names_data = saved_settings.get("data.path") or saved_settings.get("data.name")
    if not is_format_1(saved_settings) or names_data or path.name != "config.json":
        return saved_settings
    had_other_data = saved_settings.get("report.samples") is False
    return saved_settings | {"report.samples": None, "data.in_memory": had_other_data}
