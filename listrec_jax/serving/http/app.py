"""The FastAPI application: each endpoint validates its body and calls one method of `Recommender`."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal

import fastapi
import numpy as np
import prometheus_client
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.security import HTTPBearer
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from listrec_jax._internal.logs import logger
from listrec_jax.errors import ListrecError
from listrec_jax.serving.http import bodies, responses
from listrec_jax.serving.http.access import EVENTS_PATH, HEALTH_PATH, AccessPolicy
from listrec_jax.serving.http.metrics import Metrics
from listrec_jax.serving.http.middleware import ACCESS_KEY, MonitoringMiddleware, TokenMiddleware
from listrec_jax.serving.http.reloading import Reloader
from listrec_jax.serving.http.responses import Results, make_error_response
from listrec_jax.serving.recommender import Recommender
from listrec_jax.serving.request import (
    ListsForItemRequest,
    Request,
    ResultFilter,
    SearchRequest,
    SimilarItemsRequest,
    SimilarListsRequest,
)
from listrec_jax.serving.results import ResultTable
from listrec_jax.storage.log_store import LogError

_MAX_INLINE_K = 100
_MAX_DETAIL_LENGTH = 500
_UNION_MEMBER_DEPTH = 3  # The length of an error location such as ("body", "users", "str").
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    401: {"model": responses.Error, "description": "The bearer token is missing or wrong."},
    413: {"description": f"The body is larger than {bodies.MAX_BODY_BYTES} bytes."},
    422: {"model": responses.Error, "description": "The request is invalid or exceeds a limit."},
    503: {"model": responses.Error, "description": "The edits cannot be read or stored."},
}
# This only declares the scheme in the OpenAPI schema: `TokenMiddleware` checks the token.
_BEARER_SCHEME = fastapi.Depends(HTTPBearer(auto_error=False))


class _AnyTextConvertor(PathConvertor):
    regex = r"[\s\S]*"  # An id can have slashes and line breaks.


register_url_convertor("any_text", _AnyTextConvertor())


def create_app(
    recommender: Recommender, policy: AccessPolicy, metrics_directory: str | None = None
) -> fastapi.FastAPI:
    """Returns the application of one worker. `metrics_directory` is shared by all workers."""
    metrics = Metrics(metrics_directory)
    reloader = Reloader(recommender, metrics)

    @contextlib.asynccontextmanager
    async def reload_in_background(app: fastapi.FastAPI) -> AsyncIterator[None]:
        with reloader.run_in_background():
            yield

    app = fastapi.FastAPI(
        title="listrec",
        version="1",
        docs_url=None,  # These pages load scripts from another host.
        redoc_url=None,
        redirect_slashes=False,
        lifespan=reload_in_background,
        responses=_ERROR_RESPONSES,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={
            RequestValidationError: _handle_invalid_body,
            LogError: _handle_store_error,
            ListrecError: _handle_invalid_request,
        },
        telemetry={"tracing": False, "metrics": False, "logs": False},  # Its logs can hold request data.
    )
    _add_query_routes(app, recommender, metrics)
    _add_edit_routes(app, recommender)
    _add_monitoring_routes(app, recommender, metrics)
    app.add_middleware(RequestBodyLimitMiddleware, bodies.MAX_BODY_BYTES)
    app.add_middleware(TokenMiddleware, policy, lambda: recommender.version)
    if policy.allowed_hosts is None:
        app.openapi()["security"] = [{"HTTPBearer": []}]  # The result is cached.
    else:
        app.add_middleware(TrustedHostMiddleware, policy.allowed_hosts)
    app.add_middleware(MonitoringMiddleware, metrics)  # The last one added runs first.
    return app


def _add_query_routes(app: fastapi.FastAPI, recommender: Recommender, metrics: Metrics) -> None:
    query_kind = recommender.roles.query  # A live directory keeps its task.

    @app.post("/v1/recommend", response_model=Results[responses.Recommendation])
    async def recommend(body: bodies.RecommendBody) -> fastapi.Response:
        """Returns the best lists or items for each user, or the best items for each list."""
        request = Request(**body.get_arguments())
        user_count = bodies.count_named_queries(request, query_kind)
        if request.all_users or request.all_lists:
            user_count = await run_in_threadpool(lambda: len(recommender.query_ids))
        bodies.check_recommend_size(request, user_count, f"{query_kind}s")
        is_small = user_count == 1 and not request.variety and request.text is None
        return await _run_query(recommender, request, is_small=is_small, on_result=metrics.record_answers)

    @app.post("/v1/similar_lists", response_model=Results[responses.SimilarList])
    async def similar_lists(body: bodies.SimilarListsBody) -> fastapi.Response:
        """Returns the lists most similar to each given list."""
        request = SimilarListsRequest(**body.get_arguments())
        list_count = bodies.count_ids(request.list_id)
        if request.all_lists:
            list_count = await run_in_threadpool(
                lambda: int(np.sum(recommender.lists.get("recommendable", 0)))
            )
        bodies.check_size(request, list_count, "lists")
        # The first call after each change of the lists builds an index.
        return await _run_query(recommender, request, is_small=False)

    @app.post("/v1/lists_for_item", response_model=Results[responses.ListResult])
    async def lists_for_item(body: bodies.ListsForItemBody) -> fastapi.Response:
        """Returns the best lists that contain an item."""
        return await _run_query(recommender, ListsForItemRequest(**body.get_arguments()), is_small=True)

    @app.post("/v1/similar_items", response_model=Results[responses.SimilarItem])
    async def similar_items(body: bodies.SimilarItemsBody) -> fastapi.Response:
        """Returns the items most similar to each given item."""
        request = SimilarItemsRequest(**body.get_arguments())
        bodies.check_size(request, bodies.count_ids(request.item_id), "items")
        return await _run_query(recommender, request, is_small=False)

    @app.post("/v1/search_lists", response_model=Results[responses.ListResult])
    async def search_lists(body: bodies.SearchBody) -> fastapi.Response:
        """Returns the lists that match a text."""
        return await _run_query(recommender, SearchRequest(**body.get_arguments()), is_small=False)

    @app.post("/v1/predict", response_model=Results[responses.Prediction])
    def predict(body: bodies.PredictBody) -> fastapi.Response:
        """Returns the predicted rating, or the probability of a click, of each pair."""
        table = ResultTable.from_frame(recommender.predict(body.get_columns(recommender.prediction_columns)))
        return responses.make_results_response(
            table._replace(attrs={"skipped": table.attrs["unknown"]}, version=recommender.version)
        )


async def _run_query(
    recommender: Recommender,
    request: ResultFilter,
    *,
    is_small: bool,
    on_result: Callable[[ResultTable], None] = lambda _: None,
) -> fastapi.Response:
    """Runs a small query on the event loop, which saves two thread switches."""

    def compute_response() -> fastapi.Response:
        on_result(table := recommender.answer_request(request))
        return responses.make_results_response(table)

    if is_small and request.k + request.offset <= _MAX_INLINE_K and recommender.is_warm:
        return compute_response()
    return await run_in_threadpool(compute_response)


def _add_edit_routes(app: fastapi.FastAPI, recommender: Recommender) -> None:
    options: dict[str, Any] = {"status_code": 204, "dependencies": [_BEARER_SCHEME]}

    @app.put("/v1/lists/{list_id:any_text}", **options)
    def put_list(list_id: bodies.PathId, body: bodies.ListBody) -> None:
        """Adds a list, or edits any of its fields. The edit is on disk before the response is sent."""
        recommender.add_lists(**body.get_keyed_arguments(list_id))

    @app.delete("/v1/lists/{list_id:any_text}", **options)
    def withdraw_list(list_id: bodies.PathId) -> None:
        """Withdraws a list. The edit is on disk before the response is sent."""
        recommender.withdraw(list_id)

    @app.delete("/v1/items/{item_id:any_text}", **options)
    def withdraw_item(item_id: bodies.PathId) -> None:
        """Withdraws an item."""
        recommender.withdraw(items=item_id)

    @app.post(EVENTS_PATH, **options)
    def record_events(body: bodies.EventsBody) -> None:
        """Stores what users have done. All events are on disk before the response is sent, or none is."""
        recommender.record_events([event.get_arguments() for event in body.events])

    @app.delete("/v1/users/{user_id:any_text}", **options)
    def erase_user(user_id: bodies.PathId) -> None:
        """Erases a user."""
        recommender.erase_users(user_id)

    @app.delete("/v1/withdrawals/{withdrawn_id:any_text}", **options)
    def undo_withdrawal(withdrawn_id: bodies.PathId, kind: Literal["list", "item"] | None = None) -> None:
        """Undoes the withdrawal of a list or an item. `kind` defaults to what the run recommends."""
        recommender.restore(**{f"{kind or recommender.roles.target}s": withdrawn_id})


def _add_monitoring_routes(app: fastapi.FastAPI, recommender: Recommender, metrics: Metrics) -> None:
    @app.get(HEALTH_PATH, response_model_exclude_unset=True)
    def get_health(request: fastapi.Request) -> responses.Health:
        """Succeeds if this worker can answer requests. The status needs no token."""
        recommender.warm_up()  # Raises if the edits cannot be read.
        fields: dict[str, Any] = {"status": "ok"}
        if (staleness := recommender.staleness) is not None:
            fields = {"status": "stale", "stale_seconds": round(staleness, 1)}
        if request.scope[ACCESS_KEY]:
            fields |= {"model": recommender.metrics["model"], "version": recommender.version}
        return responses.Health(**fields)

    @app.get("/metrics", response_class=fastapi.responses.PlainTextResponse)
    def get_metrics() -> fastapi.Response:
        """Returns the metrics of all workers in the Prometheus text format."""
        return fastapi.Response(metrics.render_text(), media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)


async def _handle_invalid_body(request: fastapi.Request, error: RequestValidationError) -> fastapi.Response:
    """Describes the first invalid field. FastAPI's handler echoes the input, and fails if that has a NaN."""
    if isinstance(error.body, bytes):
        return make_error_response(422, "the body must be JSON, with `Content-Type: application/json`")
    errors = error.errors()
    location = errors[0]["loc"][:2]
    if errors[0]["type"] == "json_invalid":
        detail = f"the body is not valid JSON: {errors[0]['ctx']['error']} at character {location[1]}"
    else:
        # A union reports one error for each of its types. The deepest are of the type that matched best.
        field_errors = [entry for entry in errors if entry["loc"][:2] == location]
        depth = max(len(entry["loc"]) for entry in field_errors)
        messages = dict.fromkeys(entry["msg"] for entry in field_errors if len(entry["loc"]) == depth)
        prefix = "an element of " if depth > _UNION_MEMBER_DEPTH else ""
        detail = f"{prefix}`{location[-1]}`: {', or '.join(messages)}"
    return make_error_response(422, detail[:_MAX_DETAIL_LENGTH])


async def _handle_invalid_request(request: fastapi.Request, error: ListrecError) -> fastapi.Response:
    return make_error_response(422, str(error)[:_MAX_DETAIL_LENGTH])


async def _handle_store_error(request: fastapi.Request, error: LogError) -> fastapi.Response:
    logger.error("%s", error)
    return make_error_response(503, "the edits cannot be read or stored; the server's log has the cause")
