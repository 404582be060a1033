"""Declares the settings that all configs have."""

import dataclasses
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from listrec_jax._internal.schema import ConfigSection, Setting
from listrec_jax.data import holdout
from listrec_jax.data.export_times import ExportTimes, parse_time_setting
from listrec_jax.data.synthetic import generate
from listrec_jax.data.tasks import RECOMMEND_LISTS, TASKS
from listrec_jax.errors import ListrecError
from listrec_jax.models import registry
from listrec_jax.models.base import ConfiguredModel

MAX_CUTOFF = 100_000
_GENERATOR_DEFAULTS = generate.__kwdefaults__ or {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig(ConfigSection):
    """The top-level settings."""

    label: Annotated[str, Setting("The model's name in tables and directory names.")] = ""
    task: Annotated[str, Setting("What to recommend or predict.", choices=tuple(TASKS))] = (
        RECOMMEND_LISTS.name
    )
    seed: Annotated[int, Setting("Seed of initialization and sampling.")] = 0
    refit: Annotated[
        bool | None,
        Setting(
            "Train again on all feedback after testing. By default, unless the data is a research layout."
        ),
    ] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(ConfigSection):
    """Where the data is, and how it is read and split."""

    key_prefix = "data."

    path: Annotated[str | None, Setting("A directory or file to read.")] = None
    name: Annotated[str | None, Setting("A public data set to download.")] = None
    cache: Annotated[str | None, Setting("The directory of downloaded data sets.")] = None
    names: Annotated[dict[str, str], Setting("Your table and column names, by their standard names.")] = (
        dataclasses.field(default_factory=dict)
    )
    min_rating: Annotated[
        float | None,
        Setting(
            "A row with a lower `rating` is a dislike or, in `predict_ratings`, not rated.", minimum=-1e9
        ),
    ] = None
    list_attributes: Annotated[
        tuple[str, ...], Setting("Further columns of `lists` to keep, for `where` and `max_per`.")
    ] = ()
    item_attributes: Annotated[
        tuple[str, ...], Setting("Likewise of `items`, for the tasks that recommend items.")
    ] = ()
    user_attributes: Annotated[
        tuple[str, ...], Setting("The columns of `users` that models read. Without any, it is not read.")
    ] = ()
    context: Annotated[tuple[str, ...], Setting("Further columns of `impressions`, such as the slot.")] = ()
    attribute_separator: Annotated[
        str | None, Setting("What separates several values of an attribute in one cell. By default, `|`.")
    ] = None
    escape: Annotated[
        str | None, Setting('`backslash` if the CSV writes a quote as `\\"`; `none` if a backslash is text.')
    ] = None
    exported_at: Annotated[
        str | None,
        Setting("When the export of the tables began, in ISO 8601. By default, when each file was written."),
    ] = None
    in_memory: Annotated[
        bool, Setting("True in the saved config of a run on a `Dataset`, which needs its data to be given.")
    ] = False
    split: Annotated[
        str,
        Setting(
            "How pairs are held out. Every value but `auto` overrides a `split` column.",
            choices=holdout.METHODS,
        ),
    ] = "auto"
    split_fractions: Annotated[
        tuple[float, ...], Setting("The fractions of the pairs for validation and for test.", maximum=1)
    ] = holdout.DEFAULT_FRACTIONS
    split_times: Annotated[
        tuple[str, ...],
        Setting("For `time`: when validation and test begin and, optionally, when test ends."),
    ] = ()
    fold: Annotated[
        int, Setting("For `time`: moves the split back by this many test fractions, and ignores later pairs.")
    ] = 0
    split_seed: Annotated[int, Setting("Seed of the split, which all values of `seed` have in common.")] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.exported_at is not None:
            ExportTimes.from_setting(self.exported_at)
        self.make_split_rule()

    def make_split_rule(self) -> holdout.SplitRule:
        fractions = tuple(self.split_fractions)
        if len(fractions) != 2 or min(fractions) <= 0 or sum(fractions) + self.fold * fractions[1] > 0.999:
            raise ListrecError(
                "data.split_fractions must be two positive numbers that leave pairs for training, "
                f"got {fractions} with data.fold={self.fold}"
            )
        times = tuple(parse_time_setting("data.split_times", text) / 1e9 for text in self.split_times)
        if times and (len(times) not in (2, 3) or sorted(set(times)) != list(times) or self.fold):
            raise ListrecError(
                "data.split_times must be two or three times in increasing order, without data.fold, "
                f"got {self.split_times}"
            )
        if (times or self.fold) and self.split not in ("auto", "time"):
            raise ListrecError(f"data.split_times and data.fold need data.split=time, got {self.split}")
        return holdout.SplitRule("time" if times or self.fold else self.split, fractions, times, self.fold)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GeneratedDataConfig(ConfigSection):
    """The synthetic data that a config with neither `data.path` nor `data.name` trains on."""

    key_prefix = "data.generated."

    users: Annotated[int, Setting("Number of users.", minimum=1)] = _GENERATOR_DEFAULTS["users"]
    lists: Annotated[int, Setting("Number of lists.", minimum=1)] = _GENERATOR_DEFAULTS["lists"]
    items: Annotated[int, Setting("Number of items.", minimum=1)] = _GENERATOR_DEFAULTS["items"]
    list_length: Annotated[float, Setting("Mean list length.", minimum=1)] = _GENERATOR_DEFAULTS[
        "list_length"
    ]
    items_per_user: Annotated[float, Setting("Mean items consumed.")] = _GENERATOR_DEFAULTS["items_per_user"]
    lists_per_user: Annotated[float, Setting("Mean lists followed.")] = _GENERATOR_DEFAULTS["lists_per_user"]
    friends_per_user: Annotated[float, Setting("Mean friends; 0 generates no such table.")] = 0.0
    impressions_per_user: Annotated[float, Setting("Mean impressions of lists; 0 generates none.")] = 0.0
    user_attributes: Annotated[bool, Setting("Whether to generate the table `users`.")] = False
    seed: Annotated[int, Setting("Seed of the generator.")] = _GENERATOR_DEFAULTS["seed"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(ConfigSection):
    """The training loop."""

    key_prefix = "train."

    rounds: Annotated[int, Setting("Maximum number of rounds.", minimum=1)] = 1
    patience: Annotated[int, Setting("Rounds without improvement before stopping early.", minimum=1)] = 3
    least_gain: Annotated[
        float,
        Setting("Gain that counts as improvement, relative to `eval.select` or to its gap to 1."),
    ] = 0.0
    checkpoint_seconds: Annotated[
        float, Setting("Minimum time between checkpoints; 0 saves every round.")
    ] = 60.0
    init_from: Annotated[
        str | None, Setting("A run or live directory to update. Only pairs that are new to it are held out.")
    ] = None
    warm_start: Annotated[
        bool, Setting("Start from the parameters of `train.init_from`; false trains from scratch.")
    ] = True
    update_rounds: Annotated[
        int, Setting("Maximum rounds of a warm start; 0 is `train.rounds` times the fraction of new pairs.")
    ] = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig(ConfigSection):
    """Validation and testing."""

    key_prefix = "eval."

    ks: Annotated[tuple[int, ...], Setting("Cutoffs of the metrics.", minimum=1, maximum=MAX_CUTOFF)] = (
        10,
        20,
    )
    select: Annotated[str, Setting("The validation metric that selects the best round.")] = "ndcg@20"
    candidates: Annotated[
        str, Setting("`cold` ranks only the lists with no training follower.", choices=("all", "cold"))
    ] = "all"
    protocol: Annotated[
        str, Setting("`thesis` uses the input as the ground truth.", choices=("held_out", "thesis"))
    ] = "held_out"
    max_users: Annotated[int, Setting("Size of the seeded sample of users to evaluate; 0 is all.")] = 10_000
    slices: Annotated[bool, Setting("Also evaluate users without lists and lists without followers.")] = False
    sets: Annotated[bool, Setting("Also compute the set similarity metrics.")] = False
    topics: Annotated[int, Setting("LDA topics of the topic cosine metric.", maximum=32_767)] = 80
    overlap: Annotated[
        float, Setting("Fraction of the shorter list at which two lists match in nested Jaccard.", maximum=1)
    ] = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.ks:
            raise ListrecError("eval.ks must have at least one cutoff, got none")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportConfig(ConfigSection):
    """The HTML report."""

    key_prefix = "report."

    enabled: Annotated[bool, Setting("Write report.html and its figures.")] = True
    note: Annotated[
        str, Setting("Text to show with the results, such as the source of published figures.")
    ] = ""
    samples: Annotated[
        bool | None, Setting("Show some users' ids and results. By default, only for synthetic data.")
    ] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostsConfig(ConfigSection):
    """Training on several hosts."""

    key_prefix = "hosts."

    enabled: Annotated[bool, Setting("Connect to the other hosts.")] = False
    coordinator: Annotated[
        str, Setting("ADDRESS:PORT of host 0. If empty, Slurm or the TPU runtime identifies the hosts.")
    ] = ""
    count: Annotated[int, Setting("Number of processes.", minimum=1)] = 1
    index: Annotated[int, Setting("Index of this process.")] = 0
    timeout: Annotated[int, Setting("Seconds without a heartbeat until a host has failed.", minimum=1)] = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.coordinator and self.index >= self.count:
            raise ListrecError(f"hosts.index must be less than hosts.count ({self.count}), got {self.index}")
        if self.coordinator and not self.coordinator.rpartition(":")[2].isdecimal():
            raise ListrecError(f"hosts.coordinator must be ADDRESS:PORT, got {self.coordinator!r}")


CONFIG_SECTIONS: tuple[type[ConfigSection], ...] = (
    RunConfig, DataConfig, GeneratedDataConfig, TrainConfig, EvalConfig, ReportConfig, HostsConfig,
)  # fmt: skip


def make_default_config() -> ConfigDict:
    """Returns the defaults of `CONFIG_SECTIONS`, with an empty `model` section."""
    config = ConfigDict({"model": {}})
    for section_class in CONFIG_SECTIONS:
        if prefix := section_class.key_prefix:
            parent_key, _, name = prefix.removesuffix(".").rpartition(".")
            get_section(config, parent_key)[name] = ConfigDict()
        section, hints = get_section(config, prefix), typing.get_type_hints(section_class)
        for name, value in dataclasses.asdict(section_class()).items():
            section[name] = placeholder(typing.get_args(hints[name])[0]) if value is None else value
    return config


def check_config(config: ConfigDict) -> None:
    """Raises `ListrecError` if a setting outside the `model` section is invalid."""
    prefixes = {section_class.key_prefix for section_class in CONFIG_SECTIONS}
    for section_class in CONFIG_SECTIONS:
        prefix = section_class.key_prefix
        values = get_section(config, prefix).to_dict()
        # A config file may add top-level keys of its own.
        names = values.keys() if prefix else section_class.get_settings().keys()
        section_class.from_mapping(
            {name: values[name] for name in names if f"{prefix}{name}." not in prefixes}
        )


def check_model_config(config: ConfigDict) -> None:
    """Raises `ListrecError` if the config of one model has an invalid setting."""
    model_class = registry.get_model_class(config.model.name)
    if issubclass(model_class, ConfiguredModel):
        hyperparameters = {name: value for name, value in config.model.items() if name != "name"}
        model_class.config_class.from_mapping(hyperparameters)
    check_config(config)
    if TASKS[config.task].target != "list" and config.eval.protocol == "thesis":
        raise ListrecError(f"eval.protocol=thesis applies only to recommend_lists, got task={config.task}")
    if config.train.init_from == "":
        raise ListrecError("train.init_from is empty; it must name a run or a live directory")
    if config.train.init_from and config.eval.protocol == "thesis":
        raise ListrecError(
            "eval.protocol=thesis evaluates on the training pairs, so it excludes train.init_from"
        )


def flatten_config(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted key and the value of each setting. A tuple becomes a list, as in JSON."""
    for name, value in config.items():
        if isinstance(value, Mapping | ConfigDict):
            yield from flatten_config(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", list(value) if isinstance(value, tuple) else value


def get_section(config: ConfigDict, key: str) -> ConfigDict:
    return config[key.removesuffix(".")] if key else config
