"""Items that a user has only through a private or withdrawn list are never named."""

import numpy as np
import pandas as pd
import pytest
import support

import listrec_jax as listrec


@pytest.mark.parametrize("name", ["pif", "tfidf", "max_credit", "lire"])
def test_items_derived_from_private_lists_are_redacted(name, tmp_path):
    contents = {"priv": ["secret", "both", "shared"], "pub": ["both", "x"], "other": ["shared", "x"]}
    list_items = [(list_id, item_id) for list_id, item_ids in contents.items() for item_id in item_ids]
    dataset = listrec.from_frames(
        list_items=pd.DataFrame(list_items, columns=["list_id", "item_id"]),
        user_lists=pd.DataFrame({"user_id": ["f", "g", "g"], "list_id": ["priv", "priv", "other"]}),
        lists=pd.DataFrame({"list_id": ["priv"], "recommendable": [False]}),
    )
    run = support.train_run(name, dataset, tmp_path)

    def get_output_text(**request):
        results, terms = run.recommend(**request, explain=True), run.explain(**request)
        assert len(results)
        sums = terms.pivot_table("value", "rank", "side", "sum")
        np.testing.assert_allclose(sums[["list", "user"]].T, [results.score] * 2, atol=1e-4)
        return " ".join([*results.reason, *terms.part_id, *terms.part])

    for request in ({"users": "f"}, {"lists": "priv"}):
        text = get_output_text(**request)
        assert not any(word in text for word in ("priv", "secret", "both", "shared"))

    text = get_output_text(users="g", include_seen=True)
    assert "shared" in text and "secret" not in text and "both" not in text
    assert "both" in get_output_text(users="f", items="both")
    run.withdraw("other")
    assert "shared" not in get_output_text(users="g")
