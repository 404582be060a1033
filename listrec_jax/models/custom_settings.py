"""Turns the keyword-only parameters of a user's functions into the settings of a model."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import optax

from listrec_jax.errors import ListrecError
from listrec_jax.models.hyperparameters import ModelConfig

type OptimizerLike = optax.GradientTransformation | Callable[..., optax.GradientTransformation]
"""An Optax optimizer, or a function such as `optax.adam` that makes one from `model.step_size`."""

_SUPPLIED_PARAMETER = "rngs"


def get_keyword_defaults(function: Callable[..., object]) -> dict[str, Any]:
    """Returns the keyword-only parameters of `function`, with `inspect.Parameter.empty` for no default."""
    parameters = inspect.signature(function.__init__ if isinstance(function, type) else function).parameters  # type: ignore[misc]
    return {
        name: parameter.default
        for name, parameter in parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name != _SUPPLIED_PARAMETER
    }


def select_settings(function: Callable[..., object], config: ModelConfig) -> dict[str, Any]:
    """Returns the keyword arguments of `function`."""
    return {name: getattr(config, name) for name in get_keyword_defaults(function)}


def get_optimizer_function(optimizer: OptimizerLike | None) -> Callable[..., object] | None:
    """Returns `optimizer` if it is a function of the user's, whose keyword-only parameters are settings."""
    return (
        optimizer if inspect.isfunction(optimizer) and not optimizer.__module__.startswith("optax") else None
    )


def make_optimizer(optimizer: OptimizerLike, config: Any) -> optax.GradientTransformation:
    if isinstance(optimizer, optax.GradientTransformation):
        return optimizer
    function = get_optimizer_function(optimizer)
    return optimizer(config.step_size, **(select_settings(function, config) if function else {}))


def collect_settings(
    model_name: str,
    built_in: ModelConfig,
    common_names: Iterable[str],
    functions: Iterable[Callable[..., object] | None],
) -> dict[str, Any]:
    """Returns the defaults of `common_names` and of the keyword-only parameters of `functions`."""
    parameters = [
        item for function in filter(None, functions) for item in get_keyword_defaults(function).items()
    ]
    own_defaults = {name: default for name, default in parameters if default is not inspect.Parameter.empty}
    defaults = dataclasses.asdict(built_in) | own_defaults
    for name, _ in parameters:
        if name == "name" or not isinstance(defaults.get(name), bool | int | float | str):
            raise ListrecError(
                f"{model_name}: the keyword-only parameter `{name}` needs a number, a bool or a string as "
                "its default, and cannot be called `name`"
            )
    return {name: defaults[name] for name in (*common_names, *dict(parameters))}


def make_config_class[Config: ModelConfig](
    base: type[Config], settings: dict[str, Any], declared_types: Mapping[str, Any] | None = None
) -> type[Config]:
    """Returns a subclass of `base` with `settings` as defaults. An annotated type can give bounds."""
    inherited_types = {field.name: field.type for field in dataclasses.fields(base)}
    types = dict(inherited_types)
    for name, default in settings.items():
        types.setdefault(name, (declared_types or {}).get(name, type(default)))
    fields = [(name, types[name], default) for name, default in settings.items()]
    return dataclasses.make_dataclass(
        "CustomConfig",
        fields,
        bases=(base,),
        namespace={"unused_names": inherited_types.keys() - settings.keys()},
        frozen=True,
        kw_only=True,
    )
