"""The config of a blend, which holds the `model` section and the stopping rule of each member."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated

from ml_collections import ConfigDict

from listrec_jax._internal.schema import ConfigSection, Setting
from listrec_jax.config.loading import ConfigLike, load_config, load_labeled_configs
from listrec_jax.config.sections import check_model_config
from listrec_jax.errors import ListrecError
from listrec_jax.models.blend import Blend

MEMBER_TRAIN_KEYS = ("rounds", "patience", "least_gain")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlendConfig(ConfigSection):
    """The `model` section of a blend, beside `members`."""

    key_prefix = "model."

    calibration: Annotated[bool, Setting("Whether to calibrate lists with few followers.")] = True
    select_members: Annotated[
        bool,
        Setting("Skip the members that do not suit the data, and keep only those with a significant gain."),
    ] = False
    without_follows: Annotated[
        tuple[str, ...], Setting("The labels of the members that are tried only on data without follows.")
    ] = ()


def blend(configs: Sequence[ConfigLike] | Mapping[str, ConfigLike]) -> ConfigDict:
    """Returns a config whose score is a weighted sum of the scores of `configs`.

    Each member trains and stops early as it would alone. The weights, and an offset for lists with few
    followers, are then chosen on validation. A member whose weight is 0 is left out of the run.

    A member's settings are under `model.members.LABEL`. A `model.` or `train.` setting of the blend applies
    to every member that has it. All other settings come from the first config.

    Args:
        configs: names, files or loaded configs of models that score each list. The keys of a dict are their
            labels.

    >>> config = load_config(blend(["lire_plus", "ease"]), {"model.l2": 50})
    >>> config.label, config.model.members.ease.model.l2
    ('lire_plus+ease', 50.0)
    """
    by_label = load_labeled_configs(configs)
    members: dict[str, object] = {}
    for label, member in by_label.items():
        if "compare" in member or member.model.get("name", Blend.name) == Blend.name:
            raise ListrecError(f"a member of a blend must be the config of one model, but {label} is not")
        train = {key: member.train[key] for key in MEMBER_TRAIN_KEYS}
        members[label.replace(".", "_")] = {"index": len(members), "model": member.model, "train": train}
    config = next(iter(by_label.values()))
    config.label = "+".join(by_label)
    config.model = ConfigDict({"name": Blend.name, **dataclasses.asdict(BlendConfig()), "members": members})
    return config


def is_blend(config: ConfigDict) -> bool:
    return config.model.get("name") == Blend.name


def get_blend_config(config: ConfigDict) -> BlendConfig:
    """Returns the settings of a blend. Any other model is calibrated if its `model.calibration` is true."""
    if not is_blend(config):
        return BlendConfig(calibration=config.model.get("calibration") is True)
    names = config.model.to_dict().keys() - {"name", "members"}
    return BlendConfig.from_mapping({name: config.model[name] for name in names})


def list_member_configs(config: ConfigDict) -> dict[str, ConfigDict]:
    """Returns the complete config of each member. Any other config is its own only member."""
    if not is_blend(config):
        return {config.model.name: config}
    members = {}
    for label, member in sorted(config.model.members.items(), key=lambda entry: entry[1].index):
        member_config = load_config(config)
        member_config.model = member.model
        member_config.train.update(member.train)
        members[label] = load_config(member_config)  # This selects the task's form of the model.
    return members


def check_training_config(config: ConfigDict) -> None:
    """Raises `ListrecError` if `config` has an invalid setting or no model. It reads no data."""
    if "name" not in config.model:
        raise ListrecError("this config names no model; start from one such as auto")
    get_blend_config(config)
    for member_config in list_member_configs(config).values():
        check_model_config(member_config)
