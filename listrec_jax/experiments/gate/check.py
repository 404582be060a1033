"""The result of one check."""

from typing import Literal, NamedTuple


class Check(NamedTuple):
    name: str
    result: Literal["passed", "failed", "skipped"]
    details: str
