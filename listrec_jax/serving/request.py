"""Declares the fields of each request. The Python methods, the flags and the HTTP bodies derive from these.

The flags and the bodies look up each annotation by its text. Nothing heavy is imported, so `--help` is quick.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, cast

if TYPE_CHECKING:
    import pandas as pd

type Id = str | int | float | bytes
"""An id in any type that the training tables may have. `data.ids.normalize_id` converts it to text."""

type Ids = Id | Iterable[Id]

type ById[Value] = Mapping[Any, Value] | pd.Series
"""Values keyed by `Id`. The key type is `Any` because `Mapping` is invariant in it."""

type PerUserIds = Ids | ById[Ids] | None
"""Ids for every user in the request, or by user id."""

type PerUserWeight = float | ById[float] | None

type AttributeValue = str | int | float | bool | None

type Where = Mapping[str, AttributeValue | Iterable[AttributeValue]] | None
"""The accepted values of each column."""

type UserAttributes = Mapping[str, AttributeValue | Iterable[AttributeValue]] | None
"""A user's values, by column."""

type MaxPer = Mapping[str, int] | None
"""For each column, the maximum number of one query's results that have the same value."""


def _declare_field(default: Any, description: str) -> Any:
    return dataclasses.field(default=default, metadata={"description": description})


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResultFilter:
    """The fields that every request has."""

    k: int = _declare_field(10, "The maximum number of results for each query.")
    offset: int = _declare_field(0, "The number of results to skip, for a later page.")
    distinct: bool = _declare_field(True, "Whether to leave out lists with nearly the same items as another.")
    allow: PerUserIds = _declare_field(
        None, "The only lists to return. A user without a key is not restricted."
    )
    block: PerUserIds = _declare_field(None, "Lists not to return.")
    where: Where = _declare_field(
        None, "Accepted values by attribute or `owner_id`. Values are OR, columns AND."
    )
    max_per: MaxPer = _declare_field(
        None, "By attribute or `owner_id`, the most results that may share a value."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ScoredRequest(ResultFilter):
    popularity_weight: float = _declare_field(
        1.0, "Scales the popularity term. Below 1 favors less followed lists."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(_ScoredRequest):
    """The arguments of `Recommender.recommend` and `Recommender.explain`."""

    users: Ids | None = dataclasses.field(
        default=None,
        kw_only=False,
        metadata={
            "description": "The default is the keys of `items` and `lists`, or else one anonymous user."
        },
    )
    all_users: bool = _declare_field(False, "Whether to answer for every known user.")
    all_lists: bool = _declare_field(False, "Whether to answer for every list that is not private.")
    items: PerUserIds = _declare_field(
        None, "Items to append to the history. A user with a key may be unknown."
    )
    lists: PerUserIds = _declare_field(None, "Followed lists to append likewise, or the lists to complete.")
    friends: PerUserIds = _declare_field(None, "Users to add to the friends. The user may then be unknown.")
    attributes: UserAttributes = _declare_field(
        None, "Values of `data.user_attributes`, in place of the stored ones."
    )
    group: str | None = _declare_field(
        None, "`mean` or `least_misery`: one ranking for all the users together."
    )
    text: str | None = _declare_field(None, "In complete_lists, the title of the list to complete.")
    include_seen: bool = _declare_field(
        False, "Whether to include followed lists, but not owned or disliked ones."
    )
    fallback: bool = _declare_field(False, "Whether unknown users get popular lists instead of an error.")
    explain: bool = _declare_field(
        False, "Whether to add `reason` (a sentence), `reason_type` and `reason_ids`."
    )
    variety: float = _declare_field(0.0, "From 0 to 1, the weight of uncovered items. Adds `model_score`.")
    novelty: PerUserWeight = _declare_field(
        None, "For coverage models, the weight of items not yet consumed."
    )
    diversity: PerUserWeight = _declare_field(
        None, "For coverage models, the weight of the spread over topics."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimilarListsRequest(ResultFilter):
    """The arguments of `Recommender.similar_lists`."""

    list_id: Ids | None = dataclasses.field(
        default=None, kw_only=False, metadata={"description": "One or many lists that may be recommended."}
    )
    all_lists: bool = _declare_field(False, "Whether to answer for every list that may be recommended.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListsForItemRequest(_ScoredRequest):
    """The arguments of `Recommender.lists_for_item`."""

    item_id: Id = dataclasses.field(
        kw_only=False, metadata={"description": "The item that the lists must contain."}
    )
    user: Id | None = _declare_field(None, "The user who sees the page. They may be unknown.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimilarItemsRequest(ResultFilter):
    """The arguments of `Recommender.similar_items`."""

    item_id: Ids = dataclasses.field(
        kw_only=False, metadata={"description": "One or many items that may be recommended."}
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchRequest(ResultFilter):
    """The arguments of `Recommender.search_lists`."""

    text: str = dataclasses.field(kw_only=False, metadata={"description": "The words to search for."})
    user: Id | None = _declare_field(None, "The user to personalize for. They may be unknown.")


def copy_filters(source: ResultFilter, **fields: Any) -> Request:
    """Returns a request with the fields that every request has from `source`, and `fields`."""
    return Request(
        **{field.name: getattr(source, field.name) for field in dataclasses.fields(ResultFilter)}, **fields
    )


def expand_request[**Fields, Owner, AnyRequest, Result](
    request_class: Callable[Fields, AnyRequest],
) -> Callable[[Callable[[Owner, AnyRequest], Result]], Callable[Concatenate[Owner, Fields], Result]]:
    """Decorates a method of one request, so that it takes and documents the request's fields instead."""

    def decorate_method(method: Callable[[Owner, AnyRequest], Result]) -> Any:
        @functools.wraps(method)
        def call_method(self: Owner, /, *arguments: Fields.args, **keywords: Fields.kwargs) -> Result:
            return method(self, request_class(*arguments, **keywords))

        expanded: Any = call_method
        signature, fields = inspect.signature(method), inspect.signature(request_class).parameters
        expanded.__signature__ = signature.replace(
            parameters=[signature.parameters["self"], *fields.values()]
        )
        descriptions = {
            field.name: field.metadata["description"]
            for field in dataclasses.fields(cast(Any, request_class))
        }
        arguments = "".join(f"\n    {name}: {descriptions[name]}" for name in fields)
        summary, heading, returns = (inspect.getdoc(method) or "").partition("\n\nReturns:")
        expanded.__doc__ = f"{summary}\n\nArgs:{arguments}{heading}{returns}"
        return expanded

    return decorate_method
