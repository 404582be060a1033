"""When the tables were exported, which orders what they state against edits and against other tables."""

import dataclasses
import datetime
import time
from collections.abc import Mapping
from typing import Self

import pandas as pd

from listrec_jax.errors import ListrecError

TABLE_NAMES = ("list_items", "user_items", "user_lists", "items", "lists")
MAX_CLOCK_SKEW_NS = 300 * 10**9


def parse_time_setting(key: str, text: str) -> int:
    """Returns nanoseconds since 1970, for ISO 8601, in UTC unless it has a zone, or for seconds."""
    try:
        if text.partition(".")[0].isdecimal() and len(text) > len("YYYYMMDD"):
            return pd.Timestamp(float(text), unit="s").as_unit("ns").value
        datetime.datetime.fromisoformat(text)  # pandas would also guess at other forms.
        return pd.Timestamp(text).as_unit("ns").value
    except (ValueError, OverflowError) as error:
        raise ListrecError(
            f"{key} must be ISO 8601, such as 2027-01-31T02:00:00Z, or seconds since 1970, got {text!r}"
        ) from error


@dataclasses.dataclass(frozen=True)
class ExportTimes:
    """The default stands for tables of unknown age, which count as older than every edit."""

    times_ns: Mapping[str, int] = dataclasses.field(default_factory=lambda: dict.fromkeys(TABLE_NAMES, 0))
    is_exact: bool = False  # False for an estimate, which copying the tables makes too late.

    @classmethod
    def from_current_time(cls) -> Self:
        return cls(dict.fromkeys(TABLE_NAMES, time.time_ns()))

    @classmethod
    def from_setting(cls, text: str) -> Self:
        """Parses `data.exported_at`."""
        time_ns = parse_time_setting("data.exported_at", text)
        if time_ns > time.time_ns() + MAX_CLOCK_SKEW_NS:
            raise ListrecError(
                f"data.exported_at is in the future: {text!r}; a time without a zone is in UTC"
            )
        return cls(dict.fromkeys(TABLE_NAMES, min(max(time_ns, 0), time.time_ns())), is_exact=True)

    def with_earlier_times(self, times_ns: Mapping[str, int]) -> Self:
        """Applies the times of some tables, where they are earlier. The others get the latest of those."""
        default = max(times_ns.values())
        return type(self)(
            {name: min(old, times_ns.get(name, default)) for name, old in self.times_ns.items()}
        )
