"""The `train` command: one run, or the comparison that a config describes."""

from ml_collections import ConfigDict

from listrec_jax._internal import distributed, forking
from listrec_jax._internal.buckets import to_location
from listrec_jax.config import ConfigLike, Settings, check_training_config, load_config
from listrec_jax.config.blends import is_blend
from listrec_jax.config.loading import get_label
from listrec_jax.data.tasks import TASKS
from listrec_jax.errors import ListrecError
from listrec_jax.experiments import inputs, workdirs
from listrec_jax.experiments.compare import run_comparison_config
from listrec_jax.experiments.training_run import complete_run
from listrec_jax.models import registry
from listrec_jax.reporting.comparison import Comparison
from listrec_jax.serving.recommender import Recommender
from listrec_jax.storage.log_access import use_store


def train(
    config: ConfigLike = "auto",
    data: inputs.DataLike = None,
    *,
    workdir: workdirs.WorkdirLike = None,
    settings: Settings = None,
    store: str | None = None,
) -> Recommender | Comparison:
    """Trains, evaluates and saves a model. If `workdir` holds the same run, it resumes or loads that run.

    Args:
        config: a built-in config's name, a file, or the result of `load_config`.
        data: a data set or a path. The default is what the config names, or else synthetic data.
        workdir: the run directory, which may be in a bucket. The default is a new one under `runs/`.
        settings: values that override the config, by dotted key, such as `{"model.dim": 32}`.
        store: the database of the log of `train.init_from`; see `load`.

    Returns:
        A `Recommender`, or a `Comparison` for a config with a `compare` key, such as `thesis_beta`.
    """
    forking.check_usable("train", forking.JAX, forking.TENSORSTORE)
    config = load_config(config)
    if "compare" in config:
        return run_comparison_config(config, data, workdir=workdir, settings=settings)
    config = load_config(config, settings)
    check_training_config(config)
    if not is_blend(config):
        registry.check_task_support(config.model.name, TASKS[config.task])
    if config.train.init_from:
        config.train.init_from = str(to_location(config.train.init_from, "train.init_from").absolute())
    if config.hosts.enabled:
        _connect_hosts(config.hosts, workdir)
    dataset = inputs.load_dataset(config, data)
    with use_store(store), workdirs.open_workdir(workdir, get_label(config)) as directory:
        return complete_run(inputs.record_data_source(config, data), dataset, directory)


def _connect_hosts(hosts: ConfigDict, workdir: workdirs.WorkdirLike) -> None:
    if workdir is None:
        raise ListrecError(
            "hosts.enabled requires a workdir that all hosts can read, such as one in a bucket"
        )
    distributed.connect_hosts(hosts.coordinator, hosts.count, hosts.index, timeout=hosts.timeout)
