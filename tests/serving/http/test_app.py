"""The application, called in this process."""

import functools
import importlib.util
import inspect
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import hypothesis
import pytest
import support
from fastapi.testclient import TestClient
from hypothesis import strategies
from prometheus_client.parser import text_string_to_metric_families
from tiny_runs import FIRST_IDS, get_served_ids

import listrec_jax as listrec
from listrec_jax.serving import edits
from listrec_jax.serving.http import bodies, responses
from listrec_jax.serving.http.access import AccessPolicy
from listrec_jax.serving.http.app import create_app

pytestmark = pytest.mark.xdist_group("tiny")

AUTHORIZED = {"Authorization": "Bearer secret"}
JSON_TYPE = {"Content-Type": "application/json"}
BODY_CLASSES = {
    "recommend": bodies.RecommendBody,
    "similar_lists": bodies.SimilarListsBody,
    "lists_for_item": bodies.ListsForItemBody,
    "similar_items": bodies.SimilarItemsBody,
    "search_lists": bodies.SearchBody,
}


@pytest.fixture
def run(make_tiny_run):
    return listrec.load(make_tiny_run())


@pytest.fixture
def client(run):
    return make_client(run)


def make_client(run, address="127.0.0.1", token="secret", read_token=None):
    """No socket is opened: `address` only selects the policy."""
    return TestClient(
        create_app(run, AccessPolicy.from_address(address, token, read_token)), "http://localhost"
    )


@pytest.mark.parametrize("method", BODY_CLASSES)
def test_body_has_the_arguments_and_defaults_of_its_method(method):
    parameters = list(inspect.signature(getattr(listrec.Recommender, method)).parameters.values())[1:]
    defaults = {
        name: inspect.Parameter.empty if field.is_required() else field.default
        for name, field in BODY_CLASSES[method].model_fields.items()
    }
    assert defaults == {parameter.name: parameter.default for parameter in parameters}


def test_list_body_has_the_arguments_of_add_lists():
    body = bodies.ListBody.model_construct(**dict.fromkeys(bodies.ListBody.model_fields, "value"))
    expected = inspect.signature(listrec.Recommender.add_lists).parameters.keys() - {"self", "persist"}
    assert body.get_keyed_arguments("x").keys() == expected


@pytest.mark.parametrize(
    ("method", "arguments", "row_class"),
    [
        ("recommend", {"users": "ann"}, responses.Recommendation),
        ("recommend", {"all_users": True, "k": 2, "variety": 1, "explain": True}, responses.Recommendation),
        (
            "recommend",
            {"items": {"zed": [1, "?"]}, "where": {"language": ["en", None]}},
            responses.Recommendation,
        ),
        (
            "recommend",
            {"users": ["ann", 7], "fallback": True, "max_per": {"owner_id": 1}},
            responses.Recommendation,
        ),
        ("similar_lists", {"list_id": "a", "block": "b"}, responses.SimilarList),
        ("similar_lists", {"all_lists": True, "k": 200}, responses.SimilarList),
        ("lists_for_item", {"item_id": 3}, responses.ListResult),
    ],
)
def test_response_has_the_rows_of_the_method(run, client, method, arguments, row_class):
    expected = getattr(run, method)(**arguments)
    content = client.post(f"/v1/{method}", json=arguments).json()
    assert len(expected) and content["results"] == expected.to_dict("records")
    assert content.get("skipped", {}) == expected.attrs.get("skipped", {})
    row_class.model_validate(content["results"][0], strict=True, extra="forbid")


def test_openapi_describes_every_endpoint(client):
    schema = client.get("/openapi.json").json()
    assert schema["paths"].keys() >= {"/healthz", "/metrics", "/v1/lists/{list_id}", "/v1/recommend"}
    assert schema["paths"]["/v1/lists/{list_id}"]["put"]["security"] == [{"HTTPBearer": []}]
    assert schema["components"]["schemas"]["RecommendBody"]["properties"]["k"]["maximum"] == bodies.MAX_K


@pytest.mark.parametrize(
    ("path", "list_id"),
    [("x", "x"), ("x%2F%C3%A9%20%3F", "x/é ?"), ("x/", "x/"), ("x%0A", "x\n"), ("x%0Ay", "x\ny")],
)
def test_put_withdraw_and_restore(run, client, path, list_id):
    body = {"items": [1], "title": "X", "owner_id": "cy", "attributes": {"language": "de"}}
    assert client.put(f"/v1/lists/{path}", json=body, headers=AUTHORIZED).status_code == 204
    stored = listrec.load(run.workdir)
    assert stored.recommend("ann", where={"language": "de"}).list_id.tolist() == [list_id]
    assert get_served_ids(stored, "cy") == FIRST_IDS
    assert client.delete(f"/v1/lists/{path}", headers=AUTHORIZED).status_code == 204
    assert stored.withdrawn == [list_id]
    assert client.delete(f"/v1/withdrawals/{path}", headers=AUTHORIZED).status_code == 204
    assert stored.withdrawn == []


@pytest.mark.parametrize("path", ["", "%20", "7", "a,b", "%FF"])
def test_withdrawal_that_would_not_apply_is_rejected(run, client, path):
    assert (client.delete(f"/v1/lists/{path}", headers=AUTHORIZED).status_code, run.withdrawn) == (422, [])


@pytest.mark.parametrize(
    "header", [None, "", "Bearer", "Bearer ", "Bearer secre", "secret", "Basic secret", b"Bearer \xe9"]
)
def test_edits_need_the_token(run, client, header):
    headers = {} if header is None else {"Authorization": header}
    for method, path in (("PUT", "lists"), ("DELETE", "lists"), ("DELETE", "withdrawals")):
        response = client.request(method, f"/v1/{path}/a", json={"items": [5]}, headers=headers)
        assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert not (run.workdir / "edits.sqlite").exists()


@pytest.mark.parametrize("token", [None, "", " "])
def test_edits_are_disabled_without_a_token(run, token):
    response = make_client(run, token=token).delete("/v1/lists/a", headers={"Authorization": "Bearer "})
    assert response.status_code == 403


def test_loopback_server_accepts_only_local_hosts(client):
    for host in ("localhost", "LOCALHOST:8000", "127.0.0.1:1", "[::1]:8000"):
        assert client.get("/healthz", headers={"Host": host}).status_code == 200
    for host in ("example.test", "localhost.example.test", "127.0.0.1.example.test:80", "a@localhost", ""):
        assert client.get("/healthz", headers={"Host": host} | AUTHORIZED).status_code == 400


def test_other_addresses_need_the_token_for_reading(run):
    client = make_client(run, "192.0.2.1")
    for method, path in (
        ("GET", "/metrics"),
        ("GET", "/openapi.json"),
        ("POST", "/v1/recommend"),
    ):
        assert client.request(method, path, json={}).status_code == 401
        headers = AUTHORIZED | {"Host": "example.test"}
        assert client.request(method, path, json={}, headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"host": "0.0.0.0"}, "LISTREC_TOKEN"),
        ({"host": "::"}, "LISTREC_TOKEN"),
        ({"port": 70000}, "`port`"),
        ({"workers": 0}, "`workers`"),
        ({"workdir": "missing"}, "not a run directory"),
    ],
)
def test_invalid_server_arguments_raise_before_binding(run, monkeypatch, arguments, message):
    monkeypatch.delenv("LISTREC_TOKEN", raising=False)
    monkeypatch.setattr(socket, "socket", None)
    with pytest.raises(listrec.ListrecError, match=message):
        listrec.serve(**{"workdir": run.workdir} | arguments)


def test_port_in_use_and_missing_extra_give_one_message(run, cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        status, _, stderr = cli("serve", f"--workdir={run.workdir}", f"--port={listener.getsockname()[1]}")
    assert (status, stderr.startswith("error: cannot listen on 127.0.0.1")) == (1, True)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    status, _, stderr = cli("serve", f"--workdir={run.workdir}")
    assert (status, "listrec-jax[serve]" in stderr) == (1, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"k": 1001}', "`k`: .* 1000"),
        ('{"k": 101, "variety": 0.5}', "with `variety`"),
        ('{"k": "3"}', "`k`"),
        ('{"variety": NaN}', "`variety`"),
        ('{"blocks": ["a"]}', "`blocks`"),
        ('{"block": [null]}', "an element of `block`"),
        ('{"users": "zed"}', "unknown ids"),
        ('{"users": "\\ud800"}', "`users`"),
        ('{"users":', "not valid JSON"),
        ("[]", "`body`"),
        (json.dumps({"users": list(range(1001)), "fallback": True}), "at most 1000 users"),
        (json.dumps({"users": list(range(1000)), "lists": ["a"] * 101}), "at most 100000"),
        (json.dumps({"items": {str(user): [1] for user in range(11)}, "k": 1000}), "at most 10000"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_body_gets_422_that_names_the_cause(client, content, message):
    response = client.post("/v1/recommend", content=content, headers=JSON_TYPE)
    assert response.status_code == 422
    assert re.search(message, response.json()["detail"])


def test_limits_apply_to_all_users_and_all_lists(client, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_QUERY_COUNT", 2)
    assert client.post("/v1/recommend", json={"all_users": True}).status_code == 422
    assert client.post("/v1/similar_lists", json={"all_lists": True}).status_code == 422


def test_large_body_gets_413_with_and_without_a_length(client):
    content = b" " * bodies.MAX_BODY_BYTES + b"{}"
    for body in (content, iter([content])):
        assert client.post("/v1/recommend", content=body, headers=JSON_TYPE).status_code == 413


SCALARS = strategies.one_of(
    strategies.sampled_from(["ann", "a", "7", "1", "en", "", "\ud800", "\0", 1, 2, 0.5, 1e308, 10**400]),
    strategies.none(),
    strategies.booleans(),
    strategies.integers(),
    strategies.floats(),
    strategies.text(max_size=3),
)
KEYS = strategies.sampled_from(["ann", "zed", "language", "owner_id", "", "\ud800"])
VALUES = strategies.recursive(
    SCALARS,
    lambda values: strategies.lists(values, max_size=3) | strategies.dictionaries(KEYS, values),
    max_leaves=4,
)


@pytest.mark.parametrize(
    ("method", "path", "valid_body", "body_class"),
    [
        ("POST", "recommend", {"users": "ann"}, bodies.RecommendBody),
        ("POST", "similar_lists", {"list_id": "a"}, bodies.SimilarListsBody),
        ("PUT", "lists/x", {"items": [1]}, bodies.ListBody),
    ],
)
def test_arbitrary_body_never_gets_500(client, caplog, method, path, valid_body, body_class):
    fields = strategies.sampled_from([*body_class.model_fields, "\ud800"])

    @hypothesis.settings(
        max_examples=100, deadline=None, derandomize=True, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(strategies.dictionaries(fields, VALUES, min_size=1, max_size=2))
    def check_status(changes):
        content = json.dumps(valid_body | changes)
        response = client.request(method, f"/v1/{path}", content=content, headers=JSON_TYPE | AUTHORIZED)
        assert response.status_code in (200, 204, 422), caplog.text[-1000:]

    with client:
        check_status()
        for content in (b"", b"\xff", b"[" * 100_000, b'{"k": ' + b"9" * 5000 + b"}"):
            for headers in (JSON_TYPE | AUTHORIZED, AUTHORIZED):
                assert client.request(
                    method, f"/v1/{path}", content=content, headers=headers
                ).status_code in (400, 422)


def test_logs_and_metrics_hold_no_request_data(run, client, caplog, monkeypatch):
    history = "private-history"
    client.post("/v1/recommend", json={"items": [history, 1]})
    client.post("/v1/recommend", json={"users": history})
    client.delete(f"/v1/lists/{history}", headers=AUTHORIZED)
    client.get(f"/{history}")
    monkeypatch.setattr(run, "answer_request", lambda request: {}[request.items])
    assert client.post("/v1/recommend", json={"items": history}).json() == {"detail": "internal error"}
    text = client.get("/metrics").text
    product_log = " ".join(record.getMessage() for record in caplog.records if record.name == "listrec")
    assert "KeyError" in product_log and history not in product_log + text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert {
        (sample.labels["endpoint"], sample.labels["status"], sample.value)
        for sample in samples
        if sample.name == "listrec_requests_total"
    } == {
        ("recommend", "200", 1),
        ("recommend", "422", 1),
        ("recommend", "500", 1),
        ("withdraw_list", "204", 1),
        ("none", "404", 1),
    }


def test_damaged_edit_store_gets_503(run, client):
    (run.workdir / "edits.sqlite").touch()
    assert client.get("/healthz").status_code == 503
    assert client.post("/v1/recommend", json={}).status_code == 503
    assert client.delete("/v1/lists/a", headers=AUTHORIZED).status_code == 503


@pytest.mark.parametrize(
    "fields", [{}, {"items": []}, {"items": ["unknown"]}, {"title": 5}, {"title": "x" * 5000}, {"unknown": 1}]
)
def test_put_that_restricts_is_never_refused(client, run, fields):
    before = run.lists
    response = client.put("/v1/lists/a", json={"recommendable": False} | fields, headers=AUTHORIZED)
    assert response.status_code == 204
    assert run.lists.equals(before.assign(recommendable=(before.list_id != "a").to_numpy(bool)))


def test_put_edits_any_subset_of_fields(client, run):
    assert client.put("/v1/lists/a", json={"title": "New"}, headers=AUTHORIZED).status_code == 204
    assert run.lists.query("list_id == 'a'")[["title", "item_count"]].values.tolist() == [["New", 3]]
    for body in ({}, {"title": "x" * 10**5}):
        assert client.put("/v1/lists/a", json=body, headers=AUTHORIZED).status_code == 422


@pytest.mark.parametrize("path", ["a/", "/a"])
def test_path_that_is_nearly_a_known_id_is_an_error(client, path):
    replies = [
        client.delete(f"/v1/lists/{path}", headers=AUTHORIZED),
        client.delete(f"/v1/withdrawals/{path}", headers=AUTHORIZED),
        client.put(f"/v1/lists/{path}", json={"recommendable": False}, headers=AUTHORIZED),
    ]
    assert all(reply.status_code == 422 and "resembles 'a'" in reply.text for reply in replies)


def test_results_repeat_no_unbounded_text(tmp_path):
    tables = {
        "list_items": {"list_id": ["a"], "item_id": ["x"]},
        "user_items": {"user_id": ["ann"], "item_id": ["x"]},
    }
    run = support.train_run(
        "glb", listrec.from_frames(**tables, lists={"list_id": ["a"], "title": "é" * 10**6}), tmp_path
    )
    client = make_client(run)
    assert client.post("/v1/recommend", json={}).json()["results"][0]["title"] == "é" * 1000
    assert client.post("/v1/recommend", json={"users": "u" * 10**5, "fallback": True}).status_code == 422


@pytest.mark.parametrize(("address", "is_declared"), [("127.0.0.1", False), ("192.0.2.1", True)])
def test_schema_declares_the_token_that_reads_need(run, address, is_declared):
    schema = make_client(run, address).get("/openapi.json", headers=AUTHORIZED).json()
    assert (schema.get("security") == [{"HTTPBearer": []}]) == is_declared


def test_large_body_logs_one_line_and_is_counted(client, caplog):
    assert client.post("/v1/recommend", content=b" " * 2**21, headers=JSON_TYPE).status_code == 413
    assert [record.message for record in caplog.records if record.name == "listrec"] == [
        "refused a request whose body is too large"
    ]
    assert 'status="413"' in client.get("/metrics").text


@pytest.mark.parametrize("task", ["recommend_items", "complete_lists", "predict_ratings"])
def test_tasks_on_items_warm_up_and_take_restrictions_of_lists(tmp_path, caplog, task):
    tables = {
        "list_items": {"list_id": [*"aab"], "item_id": [*"xyy"]},
        "user_items": {"user_id": ["ann", "bob"], "item_id": [*"xy"], "rating": 3},
    }
    run = support.train_run("list_knn", listrec.from_frames(**tables), tmp_path, task=task)
    with mock.patch.object(run, "answer_request", wraps=run.answer_request) as answer_request:
        client = make_client(run)
    assert answer_request.called and run.is_warm and "warming up" not in caplog.text
    assert client.put("/v1/lists/a", json={"recommendable": False}, headers=AUTHORIZED).status_code == 204
    assert client.delete("/v1/lists/b", headers=AUTHORIZED).status_code == 204
    assert run.lists.is_private.all()
    assert client.delete("/v1/withdrawals/b?kind=list", headers=AUTHORIZED).status_code == 204
    if task == "predict_ratings":
        reply = client.post("/v1/predict", json={"pairs": [{"user_id": "zed", "item_id": "x"}]})
        assert reply.json()["skipped"] == {"user_id": 1}
    else:
        assert run.lists.is_private.tolist() == [True, False]


@pytest.mark.parametrize("is_own_edit", [True, False])
def test_event_loop_goes_on_while_an_edit_is_applied(run, monkeypatch, is_own_edit):
    has_started, may_finish, edit_lists = threading.Event(), threading.Event(), edits._edit_lists

    def wait_and_edit(*arguments):
        has_started.set()
        assert may_finish.wait(60)
        return edit_lists(*arguments)

    client, other_run = make_client(run), listrec.load(run.workdir)
    if not is_own_edit:
        other_run.add_lists({"x": ["1"]})
    monkeypatch.setattr(edits, "_edit_lists", wait_and_edit)
    with client, ThreadPoolExecutor(2) as pool:
        read_results = functools.partial(client.post, "/v1/recommend", json={"users": "ann"})
        write_list = functools.partial(client.put, "/v1/lists/x", json={"items": ["1"]}, headers=AUTHORIZED)
        waiting = pool.submit(write_list if is_own_edit else read_results)
        assert has_started.wait(60)
        assert (read_results() if is_own_edit else client.get("/metrics")).status_code == 200
        may_finish.set()
        assert waiting.result().is_success and '"x"' in read_results().text


EVENTS = {"events": [{"user_id": "zed", "kind": "follow", "list_id": "a"}]}


def test_events_and_erasure(client):
    for path in ("/v1/events", "/v1/events%0A"):
        assert client.post(path, json=EVENTS).status_code == 401
    assert client.post("/v1/events", json=EVENTS, headers=AUTHORIZED).status_code == 204
    results = client.post("/v1/recommend", json={"users": "zed", "offset": 1}).json()["results"]
    assert [row["rank"] for row in results] == [2, 3]
    invalid = {"events": [{"user_id": "zed", "kind": "like", "list_id": "a"}]}
    assert "'like'" in client.post("/v1/events", json=invalid, headers=AUTHORIZED).json()["detail"]
    assert client.delete("/v1/users/zed", headers=AUTHORIZED).status_code == 204
    assert client.post("/v1/recommend", json={"users": "zed"}).status_code == 422


def test_events_may_mix_the_forms_of_timestamps_and_ids(client):
    events = [
        {"user_id": "zed", "kind": "follow", "list_id": "a", "timestamp": "2026-01-01T10:00:00Z"},
        {"user_id": 2**60 + 1, "kind": "consume", "item_id": 5, "timestamp": 1_770_000_000},
        {"user_id": "zed", "kind": "consume", "item_id": "1"},
    ]
    assert client.post("/v1/events", json={"events": events}, headers=AUTHORIZED).status_code == 204
    assert client.post("/v1/recommend", json={"users": str(2**60 + 1)}).json()["results"][0]["list_id"] == "c"


@pytest.mark.parametrize("address", ["127.0.0.1", "192.0.2.1"])
def test_read_token_allows_only_reading_and_health_needs_none(run, address):
    client, reader = make_client(run, address, read_token="reader"), {"Authorization": "Bearer reader"}
    for headers, statuses in (({}, (401, 401)), (reader, (200, 403)), (AUTHORIZED, (200, 204))):
        read = client.post("/v1/search_lists", json={"text": "a"}, headers=headers)
        assert (
            read.status_code,
            client.post("/v1/events", json=EVENTS, headers=headers).status_code,
        ) == statuses
        health = client.get("/healthz", headers=headers)
        assert list(health.json()) == (["status", "model", "version"] if headers else ["status"])
        assert (responses.VERSION_HEADER in health.headers) == bool(headers)


def test_responses_name_the_version_and_metrics_count_fallbacks(make_tiny_run, tmp_path):
    for _ in range(2):
        listrec.publish(make_tiny_run(), to=tmp_path, force=True)
    client = make_client(listrec.load(tmp_path))
    answer = client.post("/v1/recommend", json={"users": ["ann", "bob", "cy", "zed"], "fallback": True})
    others = client.post("/v1/recommend", json={"k": 0}), client.delete("/v1/lists/a", headers=AUTHORIZED)
    assert answer.json()["version"] == 2
    assert {response.headers[responses.VERSION_HEADER] for response in (answer, *others)} == {"2"}
    values = dict(line.rsplit(" ", 1) for line in client.get("/metrics").text.splitlines())
    assert (
        float(values["listrec_fallback_fraction"]) == 0.25
        and 0 < float(values["listrec_model_age_seconds"]) < 600
    )
