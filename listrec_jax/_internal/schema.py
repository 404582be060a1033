"""Typed config classes, in which each setting is declared, documented and validated once."""

import dataclasses
import functools
import math
import numbers
import typing
from collections.abc import Mapping
from typing import ClassVar, Self

from listrec_jax._internal.resources import MAX_INDEX
from listrec_jax.errors import ListrecError, make_unknown_name_error


@dataclasses.dataclass(frozen=True)
class Setting:
    """The description and valid values of a field, written as `Annotated[int, Setting(...)]`.

    The bounds are inclusive, and apply to numbers and to each element of a tuple.
    """

    description: str
    minimum: float = 0
    maximum: float = MAX_INDEX
    choices: tuple[str, ...] = ()

    def check_value(self, key: str, value: object) -> None:
        """Raises `ListrecError` if `value` is not valid for the config key `key`."""
        if self.choices and value not in self.choices:
            raise make_unknown_name_error(key, str(value), self.choices)
        for element in value if isinstance(value, tuple | list) else [value]:
            if not isinstance(element, numbers.Real):
                continue
            if not math.isfinite(element):
                raise ListrecError(f"{key} must be finite, got {element}")
            if float(element) < self.minimum:
                raise ListrecError(f"{key} must be at least {self.minimum:,}, got {element}")
            if float(element) > self.maximum:
                raise ListrecError(f"{key} must be at most {self.maximum:,}, got {element}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfigSection:
    """One section of a config. Construction validates every field that is annotated with a `Setting`."""

    key_prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for name, setting in self.get_settings().items():
            setting.check_value(self.key_prefix + name, getattr(self, name))

    @classmethod
    @functools.cache
    def get_settings(cls) -> dict[str, Setting]:
        """Returns the `Setting` of each annotated field, by field name."""
        hints = typing.get_type_hints(cls, include_extras=True)
        return {
            name: annotation
            for name, hint in hints.items()
            for annotation in getattr(hint, "__metadata__", ())
            if isinstance(annotation, Setting)
        }

    @classmethod
    def from_mapping(cls, values: Mapping[str, typing.Any]) -> Self:
        """Returns the section with `values` in place of the defaults. An unknown key is an error."""
        keys = [cls.key_prefix + field.name for field in dataclasses.fields(cls)]
        for name in values:
            if cls.key_prefix + name not in keys:
                raise make_unknown_name_error("setting", cls.key_prefix + name, keys)
        return cls(**values)
