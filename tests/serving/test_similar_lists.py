import io

import pandas as pd
import pytest
import support

import listrec_jax as listrec

CONTENTS = {"a": "xy", "items": "yz", "words": "p", "fans": "q", "alone": "r", "private": "xy"}


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    dataset = listrec.from_frames(
        list_items={"list_id": list(CONTENTS), "item_id": [list(items) for items in CONTENTS.values()]},
        user_lists={"user_id": ["ann", "bob"], "list_id": [["a", "fans"], ["a", "fans", "private"]]},
        lists={
            "list_id": ["a", "words", "private"],
            "title": ["Deep space", "Far", "Deep space"],
            "description": ["", "All about SPACE", ""],
            "recommendable": [True, True, False],
        },
    )
    return support.train_run("glb", dataset, tmp_path_factory.mktemp("similar")).workdir


@pytest.fixture
def run(workdir, copy_run):
    return listrec.load(copy_run(workdir))


def test_only_lists_with_shared_evidence_are_similar(run):
    results = run.similar_lists(all_lists=True)
    assert list(results.columns) == ["query_list_id", "rank", "list_id", "score", "title"]
    assert {key: set(ids) for key, ids in results.groupby("query_list_id").list_id} == {
        "a": {"items", "words", "fans"},
        **{list_id: {"a"} for list_id in ("items", "words", "fans")},
    }
    assert results.score.between(0, 1, inclusive="right").all()
    assert run.similar_lists("alone").empty and run.similar_lists([]).empty


def test_several_ids_equal_single_requests(run):
    actual = run.similar_lists(["words", "a", "alone", "a"], k=2, block="fans")
    expected = [run.similar_lists(list_id, k=2, block="fans") for list_id in ("words", "a")]
    assert actual.query_list_id.tolist() == ["words", "a", "a"]
    pd.testing.assert_frame_equal(
        actual.drop(columns="query_list_id"), pd.concat(expected, ignore_index=True)
    )


def test_edits_apply(run):
    run.add_lists({"copy": ["x", "y"], "other": ["r"]}, descriptions={"other": "far away"})
    run.withdraw("fans")
    assert run.similar_lists("a").list_id[0] == "copy"
    assert run.similar_lists("other").list_id.tolist() == ["alone", "words"]
    assert "fans" not in run.similar_lists(all_lists=True).to_csv()
    for list_id in ("fans", "private", "unknown"):
        with pytest.raises(listrec.ListrecError, match=f"unknown, empty or not recommendable: '{list_id}'"):
            run.similar_lists(list_id)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either"),
        ({"list_id": "a", "all_lists": True}, "either"),
        ({"list_id": {"ann": "a"}}, "not a mapping"),
        ({"list_id": "a", "k": 0}, "at least 1"),
    ],
)
def test_invalid_query_is_an_error(run, arguments, message):
    with pytest.raises(listrec.ListrecError, match=message):
        run.similar_lists(**arguments)


@pytest.mark.parametrize(
    ("flags", "query"),
    [
        ("--all_lists", {"all_lists": True}),
        ("--similar_to=a", {"list_id": "a"}),
        ("--similar_to=a,fans --similar_to=words", {"list_id": ["a", "fans", "words"]}),
    ],
)
def test_flags(run, cli, flags, query):
    output = cli("recommend", f"--workdir={run.workdir}", *flags.split())[1]
    actual = pd.read_csv(io.StringIO(output), keep_default_na=False)
    pd.testing.assert_frame_equal(actual, run.similar_lists(**query), check_dtype=False)
