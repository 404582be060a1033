"""The settings that all configs have, and loading a config by name or path."""

from listrec_jax.config.blends import check_training_config
from listrec_jax.config.loading import ConfigLike, Settings, list_config_names, load_config
from listrec_jax.config.sections import (
    CONFIG_SECTIONS,
    check_config,
    flatten_config,
    make_default_config,
)

__all__ = [
    "CONFIG_SECTIONS",
    "ConfigLike",
    "Settings",
    "check_config",
    "check_training_config",
    "flatten_config",
    "list_config_names",
    "load_config",
    "make_default_config",
]
