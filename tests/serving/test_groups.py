"""`recommend(group=...)`."""

import numpy as np
import pandas as pd
import pytest
import support

import listrec_jax as listrec
from listrec_jax import ListrecError

MEMBERS = ["u001", "u002", support.OWNER]
RULES = {"mean": "mean", "least_misery": "min"}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", ["lire_plus", "bpr", "pif", "blend"])
def test_score_aggregates_standardized_scores_and_is_explained(get_trained_workdir, name, rule):
    run, request = (
        listrec.load(get_trained_workdir(name)),
        {"users": [*MEMBERS, "zed"], "fallback": True, "distinct": False},
    )
    scores = (
        run.recommend(**request, k=1000).pivot(index="list_id", columns="user_id", values="score").dropna()
    )
    expected = ((scores - scores.mean()) / scores.std(ddof=0)).agg(RULES[rule], axis=1)
    results = run.recommend(**request, group=rule, k=1000)
    assert set(results.list_id) == set(expected.index) and results.score.is_monotonic_decreasing
    np.testing.assert_allclose(results.score, expected[results.list_id], atol=1e-4)
    for _, terms in run.explain(**request, group=rule).groupby("side"):
        np.testing.assert_allclose(terms.groupby("rank").value.sum(), results.score[:10], atol=1e-3)


@pytest.mark.parametrize("name", ["lire_plus", "max_credit"])
def test_filters_pages_and_reasons(get_trained_workdir, name):
    run = listrec.load(get_trained_workdir(name))
    first = run.recommend(MEMBERS, group="mean", k=20, explain=True)
    pages = [run.recommend(MEMBERS, group="mean", k=10, offset=offset, explain=True) for offset in (0, 10)]
    pd.testing.assert_frame_equal(pd.concat(pages, ignore_index=True), first)
    assert (
        set(first.user_id) == {"(group)"}
        and not first.reason.str.contains("secret|which you liked|u00").any()
    )
    assert first.reason_type.isin(["popular", "other"]).mean() < 0.5

    a, b, c, d = first.list_id[:4]
    allowed = run.recommend(
        MEMBERS, group="mean", allow={"u001": [a, b, c, d], "u002": [b, c, d]}, block={support.OWNER: [c]}
    )
    assert set(allowed.list_id) == {b, d}
    assert len(run.recommend(MEMBERS, group="least_misery", variety=0.5)) == 10
    assert run.recommend(MEMBERS, group="mean", allow=[]).empty


def test_coverage_model_covers_the_items_of_all_members(get_trained_workdir):
    run, tables = listrec.load(get_trained_workdir("max_credit")), support.make_small_tables()
    items, lists = (
        tables[f"user_{kind}s"].set_index("user_id").loc[MEMBERS, f"{kind}_id"].tolist()
        for kind in ("item", "list")
    )
    expected = run.recommend(items=items, lists=[*lists, support.OWNED])
    for rule in RULES:
        pd.testing.assert_frame_equal(run.recommend(MEMBERS, group=rule).iloc[:, 1:], expected.iloc[:, 1:])


def test_group_of_unknown_users_gets_popular_lists(get_trained_workdir):
    run = listrec.load(get_trained_workdir("bpr"))
    results = run.recommend(["x", "y"], group="mean", fallback=True)
    assert set(results.source) == {"popular"} and results.list_id.tolist() == run.recommend().list_id.tolist()
    for request, message in (
        ({"users": MEMBERS, "group": "max"}, "must be 'mean' or"),
        ({"users": [], "group": "mean"}, "one member"),
    ):
        with pytest.raises(ListrecError, match=message):
            run.recommend(**request)


def test_command_line_and_http_match_python(get_trained_workdir, cli):
    run = listrec.load(get_trained_workdir("pif"))
    expected = run.recommend(MEMBERS, group="least_misery").list_id.tolist()
    _, output, _ = cli(
        "recommend", "--workdir", run.workdir, "--users", ",".join(MEMBERS), "--group=least_misery"
    )
    assert [line.split(",")[2] for line in output.splitlines()[1:]] == expected
    response = support.post_json(run, "recommend", {"users": MEMBERS, "group": "least_misery"})
    assert [row["list_id"] for row in response["results"]] == expected
