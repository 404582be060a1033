"""The columns of each table, and how they are matched to the header of a file or frame."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

from listrec_jax.data.attributes import ATTRIBUTE_SETTINGS, AttributeNames
from listrec_jax.errors import ListrecError, make_unknown_name_error

ESCAPE_STYLES = ("backslash", "none")
IGNORE_COLUMN = "-"  # As a value in `data.names`, it declares that the input has no such column.


def normalize_name(name: str) -> str:
    """Returns a table or column name without case, spaces or punctuation.

    >>> normalize_name(" List-ID")
    'listid'
    """
    return re.sub(r"[\W_]", "", name).casefold()


@dataclasses.dataclass(frozen=True)
class ColumnSpec:
    """The columns to read. `renamed` maps a column to its name in the input."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    keeps_empty_lists: bool = False  # Whether an empty list in a cell is a missing value, not zero rows.
    attributes: Sequence[str] = ()  # The optional columns in which a cell can have several values.
    skips_metadata: bool = False  # Whether a block with some of the same columns can precede the header.
    escape: str | None = None  # The value of `data.escape`.

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.required, *self.optional

    def find_columns(self, header: Sequence[str]) -> dict[str, list[int]]:
        """Returns the indices in `header` that match each column: by its mapped name, or else by its own."""
        header_keys = [normalize_name(name) for name in header]
        matches = {}
        for column in self.columns:
            mapped_name = self.renamed.get(column, column)
            if mapped_name == IGNORE_COLUMN:
                continue
            for key in (normalize_name(mapped_name), normalize_name(column)):
                if key and key in header_keys:
                    matches[column] = [index for index, other in enumerate(header_keys) if other == key]
                    break
        return matches

    def select_columns(self, header: Sequence[str], source: str) -> dict[str, int]:
        """Returns each column's index in `header`. Raises if a required one is absent or any is repeated."""
        matches = self.find_columns(header)
        for column in self.required:
            if column not in matches:
                raise ListrecError(
                    f"{source}: there is no column {self.renamed.get(column, column)!r} among "
                    f"{list(header)}; the setting data.names maps other names"
                )
        for column, indices in matches.items():
            if len(indices) > 1:
                raise ListrecError(f"{source}: more than one column is called {column!r}")
        return {column: indices[0] for column, indices in matches.items()}

    def list_unused_names(self, header: Sequence[str]) -> list[str]:
        """Returns the names in `header` that match no column."""
        used = {index for indices in self.find_columns(header).values() for index in indices}
        return [name for index, name in enumerate(header) if name.strip() and index not in used]

    def with_optional(self, columns: Collection[str]) -> "ColumnSpec":
        """Returns a spec in which `columns` are not required."""
        required = [column for column in self.required if column not in columns]
        optional = [column for column in self.columns if column not in required]
        return dataclasses.replace(self, required=required, optional=optional)

    def with_attributes(self, names: Sequence[str]) -> "ColumnSpec":
        """Returns a spec that also reads the optional columns `names`."""
        return dataclasses.replace(self, optional=(*self.optional, *names), attributes=names)


TABLE_SPECS = {
    "list_items": ColumnSpec(("list_id", "item_id"), ("position", "timestamp")),
    "user_items": ColumnSpec(("user_id", "item_id"), ("timestamp", "split", "rating")),
    "user_lists": ColumnSpec(("user_id", "list_id"), ("timestamp", "split", "rating")),
    "items": ColumnSpec(("item_id",), ("title", "text", "recommendable")),
    "lists": ColumnSpec(("list_id",), ("title", "description", "owner_id", "recommendable")),
    "friends": ColumnSpec(("user_id", "friend_id"), ("timestamp",)),
    "users": ColumnSpec(("user_id",)),
    "impressions": ColumnSpec(("user_id", "clicked"), ("item_id", "list_id", "timestamp", "split")),
}
# Other exports have these names too, so such a table counts only if it has the columns and is needed.
OPTIONAL_TABLES = ("friends", "users", "impressions")


def parse_attribute_names(**settings: str | Sequence[str]) -> AttributeNames:
    """Takes `ATTRIBUTE_SETTINGS`. It leaves out repeated names, and the columns that are always read.

    >>> parse_attribute_names(list_attributes=["language", "owner_id", "language"])["lists"]
    ['language']
    """
    names_by_table = {}
    for table, setting in ATTRIBUTE_SETTINGS.items():
        names = settings.get(setting, ())
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, Collection) or not all(
            isinstance(name, str) and name.strip() for name in names
        ):
            raise ListrecError(f"data.{setting} must be column names, got {names!r:.80}")
        names = [name for name in dict.fromkeys(names) if (table, name) != ("lists", "owner_id")]
        for name in names:
            if normalize_name(name) in map(normalize_name, TABLE_SPECS[table].columns):
                raise ListrecError(f"data.{setting} names {name!r}, a standard column of {table}; remove it")
        names_by_table[table] = names
    if shared := set(names_by_table["users"]) & set(names_by_table["impressions"]):
        raise ListrecError(
            f"data.user_attributes and data.context both name {min(shared)!r}; rename one column"
        )
    return names_by_table


def make_table_specs(
    names: Mapping[str, str], attribute_names: AttributeNames | None = None, escape: str | None = None
) -> dict[str, ColumnSpec]:
    """Returns `TABLE_SPECS` with the mapping `data.names` applied, and with the attribute columns."""
    if escape not in (None, *ESCAPE_STYLES):
        raise ListrecError(f"data.escape must be {' or '.join(ESCAPE_STYLES)}, got {escape!r}")
    known_keys = set(TABLE_SPECS)
    specs = {}
    for table, spec in TABLE_SPECS.items():
        renamed = {}
        for column in spec.columns:
            for key in (column, f"{table}:{column}"):
                known_keys.add(key)
                if key in names:
                    renamed[column] = names[key]
        specs[table] = dataclasses.replace(spec, renamed=renamed, escape=escape)
    for key, name in names.items():
        if key not in known_keys:
            raise make_unknown_name_error("table or column in data.names", key, known_keys)
        if not isinstance(name, str) or not name.strip():
            raise ListrecError(f"data.names.{key} must be a name, got {name!r}")
    return specs | {
        table: specs[table].with_attributes(columns) for table, columns in (attribute_names or {}).items()
    }
