"""What is known of users besides their history: their friends and their attributes."""

import dataclasses
from typing import Literal, Self

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.features import Attributes, take_attribute_rows

type ProfileField = Literal["friends", "attributes"]


@dataclasses.dataclass(frozen=True, eq=False)
class Profiles:
    """One row for each user. *People* are the users or, where the queries are lists, those lists' owners.

    Attributes:
        friends: [rows, people] ones, or None if the data has no friends.
        attributes: the columns of `data.user_attributes`, for an `AttributeEncoder`.
    """

    friends: csr_array | None = None
    attributes: Attributes = dataclasses.field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.friends is not None or bool(self.attributes)

    def take_rows(self, rows: np.ndarray) -> Self:
        """Returns the profiles at the indices `rows`. That of −1 is empty."""
        if not self:
            return self
        friends = None if self.friends is None else csr.take_rows(self.friends, rows)
        return type(self)(friends, take_attribute_rows(self.attributes, rows))

    def count_values(self, field: ProfileField) -> np.ndarray | int:
        """Returns [rows] the number of friends or of attribute values, or 0 if the data has none."""
        if field == "attributes":
            return sum(map(csr.count_per_row, self.attributes.values()))
        return 0 if self.friends is None else csr.count_per_row(self.friends)

    def remove_people(self, is_removed: np.ndarray) -> Self:
        """Takes [people], which are the rows too. Their rows become empty, and they are nobody's friend."""
        kept = self.take_rows(np.where(is_removed, -1, np.arange(len(is_removed))))
        if kept.friends is None:
            return kept
        return dataclasses.replace(
            kept, friends=csr.filter_entries(kept.friends, ~is_removed[kept.friends.indices])
        )


NO_PROFILES = Profiles()
