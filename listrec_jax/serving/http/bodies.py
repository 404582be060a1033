"""The bodies of requests, and their limits. Each field is the `Recommender` argument of the same name."""

import dataclasses
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Self

import pydantic

from listrec_jax._internal.logs import logger
from listrec_jax.data.attributes import format_attribute
from listrec_jax.errors import ListrecError
from listrec_jax.serving.request import (
    ListsForItemRequest,
    Request,
    ResultFilter,
    SearchRequest,
    SimilarItemsRequest,
    SimilarListsRequest,
)
from listrec_jax.serving.request_ids import MAX_ID_LENGTH

MAX_BODY_BYTES = 2**20
MAX_K = 1000
MAX_QUERY_COUNT = 1000  # The users of `recommend`, or the lists of `similar_lists`.
MAX_RESULT_COUNT = 10_000  # The number of queries times `k`.
MAX_SHARED_ID_COUNT = 100_000  # The number of users times the `items` and `lists` that they share.
MAX_VARIETY_K = 100  # The cost of reranking grows with the square of `k`.
MAX_VARIETY_RESULT_COUNT = 1000
MAX_EVENT_COUNT = 1000
_FIELD_LIMITS = {"k": {"ge": 1, "le": MAX_K}, "offset": {"ge": 0, "le": MAX_K}}

type IdText = Annotated[str, pydantic.Field(max_length=MAX_ID_LENGTH)]
type Id = IdText | int
type Ids = Id | Annotated[list[Id], pydantic.FailFast()]
type PerUserIds = Ids | dict[IdText, Ids | None] | None
type PerUserWeight = float | dict[str, float | None] | None
type AttributeValue = str | bool | int | float | None
type AttributeValues = AttributeValue | Annotated[list[AttributeValue], pydantic.FailFast()]
type Where = dict[str, AttributeValues] | None
type UserAttributes = dict[str, AttributeValues] | None
type MaxPer = dict[str, int] | None


def _check_path_encoding(text: str) -> str:
    """Decoding replaces invalid bytes, and a withdrawal of the resulting id would have no effect."""
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise ValueError("the id must be percent-encoded UTF-8")
    return text


PathId = Annotated[str, pydantic.AfterValidator(_check_path_encoding)]


class Body(pydantic.BaseModel):
    """An unknown field is an error, since a mistyped restriction would be lost. No type is converted."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    def get_arguments(self) -> dict[str, Any]:
        """Returns the fields that the request has. The method's defaults apply to the others."""
        return {name: getattr(self, name) for name in self.model_fields_set}


def _derive_body(name: str, request_class: type[ResultFilter]) -> type[Body]:
    """Returns a body with the fields of `request_class`, whose annotations take the JSON types above."""
    hints = typing.get_type_hints(request_class, localns=globals())
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(request_class):
        default = ... if field.default is dataclasses.MISSING else field.default
        limits: dict[str, Any] = _FIELD_LIMITS.get(field.name, {})
        fields[field.name] = hints[field.name], pydantic.Field(default, **field.metadata, **limits)
    return pydantic.create_model(name, __base__=Body, **fields)


if typing.TYPE_CHECKING:
    type RecommendBody = Body
    type SimilarListsBody = Body
    type ListsForItemBody = Body
    type SimilarItemsBody = Body
    type SearchBody = Body
else:
    RecommendBody = _derive_body("RecommendBody", Request)
    SimilarListsBody = _derive_body("SimilarListsBody", SimilarListsRequest)
    ListsForItemBody = _derive_body("ListsForItemBody", ListsForItemRequest)
    SimilarItemsBody = _derive_body("SimilarItemsBody", SimilarItemsRequest)
    SearchBody = _derive_body("SearchBody", SearchRequest)


def check_size(request: ResultFilter, query_count: int, noun: str) -> None:
    """Raises `ListrecError` if `query_count` users or lists exceed the limits."""
    if query_count > MAX_QUERY_COUNT:
        raise ListrecError(f"a request can have at most {MAX_QUERY_COUNT} {noun}, got {query_count}")
    if query_count * (rank_count := request.k + request.offset) > MAX_RESULT_COUNT:
        raise ListrecError(
            f"the number of {noun} times `k` must be at most {MAX_RESULT_COUNT}, "
            f"got {query_count} × {rank_count}; `k` includes `offset`"
        )


def check_recommend_size(request: Request, query_count: int, noun: str) -> None:
    check_size(request, query_count, noun)
    histories = (request.items, request.friends, None if noun == "lists" else request.lists)
    shared_count = sum(len(history) for history in histories if isinstance(history, list))
    if query_count * shared_count > MAX_SHARED_ID_COUNT:
        raise ListrecError(
            f"the number of users times the ids in `items`, `lists` and `friends` must be at most "
            f"{MAX_SHARED_ID_COUNT}, got {query_count} × {shared_count}"
        )
    rank_count = request.k + request.offset
    if request.variety and (
        rank_count > MAX_VARIETY_K or query_count * rank_count > MAX_VARIETY_RESULT_COUNT
    ):
        raise ListrecError(
            f"with `variety`, `k` must be at most {MAX_VARIETY_K}, and the number of users times `k` "
            f"at most {MAX_VARIETY_RESULT_COUNT}, got {query_count} × {rank_count}; `k` includes `offset`"
        )


def count_named_queries(request: Request, kind: str) -> int:
    """Returns the number of users or, if that is the `kind` of a query, of lists."""
    query_ids = request.users if kind == "user" else request.lists
    if query_ids is not None and not isinstance(query_ids, dict):
        return count_ids(query_ids)
    keyed_histories = [
        history for history in (request.items, request.lists, request.friends) if isinstance(history, dict)
    ]
    return len(set().union(*keyed_histories)) or 1


class Pair(Body):
    """Further fields are columns of the run's context, or attributes of a user without feedback."""

    model_config = pydantic.ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, AttributeValues]

    user_id: Id
    item_id: Id | None = None
    list_id: Id | None = None


class PredictBody(Body):
    """The rows of `Recommender.predict`."""

    pairs: list[Pair] = pydantic.Field(min_length=1, max_length=MAX_RESULT_COUNT, fail_fast=True)

    def get_columns(self, known_names: Sequence[str]) -> dict[str, list[str | None]]:
        rows = [pair.model_dump(exclude_none=True) for pair in self.pairs]
        if unknown_names := set().union(*rows).difference(known_names):
            raise ListrecError(
                f"a pair has the field {min(unknown_names)!r:.80}; this run takes {', '.join(known_names)}"
            )
        return {name: [format_attribute(row.get(name), name) or None for row in rows] for name in known_names}


class Event(Body):
    user_id: Id
    kind: str = pydantic.Field(description="follow, unfollow, consume, unconsume or dislike.")
    list_id: Id | None = None
    item_id: Id | None = None
    timestamp: str | float | None = pydantic.Field(None, description="ISO 8601, or seconds since 1970.")


class EventsBody(Body):
    events: list[Event] = pydantic.Field(max_length=MAX_EVENT_COUNT, fail_fast=True)


class ListBody(Body):
    """One list for `Recommender.add_lists`. A known list keeps what is absent or null."""

    items: Annotated[list[Id], pydantic.FailFast()] | None = None
    title: str | None = None
    description: str | None = None
    owner_id: Id | None = None
    recommendable: bool | None = None
    attributes: dict[str, AttributeValues] | None = None

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def keep_restriction(cls, body: Any, validate: pydantic.ModelWrapValidatorHandler[Self]) -> Self:
        """Drops the invalid fields of a body that makes the list private, which must not be refused."""
        try:
            return validate(body)
        except pydantic.ValidationError as error:
            if not (isinstance(body, dict) and body.get("recommendable") is False):
                raise
            invalid_names = {entry["loc"][0] for entry in error.errors() if entry["loc"]}
            logger.warning("a list is made private, but %d invalid fields are skipped", len(invalid_names))
            return validate(
                {
                    name: value
                    for name, value in body.items()
                    if name in cls.model_fields.keys() - invalid_names
                }
            )

    def get_keyed_arguments(self, list_id: str) -> dict[str, Any]:
        values = {
            "contents": self.items,
            "titles": self.title,
            "descriptions": self.description,
            "owners": self.owner_id,
            "recommendable": self.recommendable,
            "attributes": self.attributes,
        }
        if all(value is None for value in values.values()):
            raise ListrecError(f"the body must have one of {', '.join(type(self).model_fields)}")
        return {argument: {list_id: value} for argument, value in values.items() if value is not None}


def count_ids(ids: object) -> int:
    return len(ids) if isinstance(ids, list) else 1
