"""The bodies of responses. The classes describe them in the OpenAPI schema."""

import json

import pydantic
import pydantic_core
from starlette.responses import Response

from listrec_jax.serving.results import ResultTable

VERSION_HEADER = "Listrec-Model-Version"
_JSON_TYPE = "application/json"


class ListResult(pydantic.BaseModel):
    rank: int
    list_id: str
    score: float
    title: str | None = pydantic.Field(None, description="Present if the lists have titles.")


class SimilarList(ListResult):
    query_list_id: str | None = pydantic.Field(None, description="Present unless `list_id` is a single id.")


class SimilarItem(pydantic.BaseModel):
    query_item_id: str | None = pydantic.Field(None, description="Present unless `item_id` is a single id.")
    rank: int
    item_id: str
    score: float
    title: str | None = pydantic.Field(None, description="Present if the items have titles.")


class Prediction(pydantic.BaseModel):
    """It has the ids of the request, and `rating` or `probability`."""

    user_id: str
    item_id: str | None = None
    list_id: str | None = None
    rating: float | None = None
    probability: float | None = None


class Recommendation(pydantic.BaseModel):
    """It has the two ids that the run's task matches."""

    user_id: str | None = None
    list_id: str | None = None
    item_id: str | None = None
    rank: int
    score: float
    title: str | None = pydantic.Field(None, description="Present if the results have titles.")
    source: str = pydantic.Field(description='"model" or "popular".')
    model_score: float | None = pydantic.Field(None, description="Present with `variety`.")
    reason: str | None = pydantic.Field(None, description="Present with `explain`.")
    reason_type: str | None = pydantic.Field(None, description="Present with `explain`.")
    reason_ids: list[str] | None = pydantic.Field(None, description="Present with `explain`.")


class Results[Row](pydantic.BaseModel):
    results: list[Row]
    version: int | None = pydantic.Field(description="Of the model in the live directory, or null for a run.")
    skipped: dict[str, int] | None = pydantic.Field(
        None, description="The number of unknown ids in each argument, if there are any."
    )


class Health(pydantic.BaseModel):
    status: str = pydantic.Field(description='"ok", or "stale" while the store of the edits cannot be read.')
    stale_seconds: float | None = pydantic.Field(default=None, description="Since it last could be read.")
    model: str | None = pydantic.Field(default=None, description="Present for a caller who may read.")
    version: int | None = pydantic.Field(default=None, description="Likewise; null for a run directory.")


class Error(pydantic.BaseModel):
    detail: str


def make_results_response(table: ResultTable) -> Response:
    """Returns `table` as `Results`. Validating the rows would cost more than ranking them."""
    rows = zip(*(column.tolist() for column in table.columns.values()), strict=True)
    content: dict[str, object] = {"results": [dict(zip(table.columns, row, strict=True)) for row in rows]}
    content["version"] = table.version
    if skipped_counts := table.attrs.get("skipped"):
        content["skipped"] = skipped_counts
    headers = {VERSION_HEADER: str(table.version or 0)}
    return Response(
        pydantic_core.to_json(content, inf_nan_mode="null"), headers=headers, media_type=_JSON_TYPE
    )


def make_error_response(status: int, detail: str) -> Response:
    """Escapes all but ASCII, because `detail` can quote input that is not valid Unicode."""
    return Response(json.dumps({"detail": detail}), status, media_type=_JSON_TYPE)
