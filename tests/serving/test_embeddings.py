"""The exported vectors, against the scores of `recommend`."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import support

import listrec_jax as listrec
from listrec_jax import ListrecError

WHOLE_SCORE_CONFIGS = [
    "glb",
    "bpr",
    "lme",
    "lire_uniform",
    "lire_dcg",
    "als",
    "fm",
    "topic_mf",
    "lightgcn",
    "multicbr",
]
PARTIAL_SCORE_CONFIGS = ["lire", "lire_plus", "gf_cf"]


@pytest.mark.parametrize("name", support.CONFIGS)
def test_dot_product_is_the_score_if_the_export_says_so(get_trained_workdir, name):
    workdir = get_trained_workdir(name)
    if name not in WHOLE_SCORE_CONFIGS + PARTIAL_SCORE_CONFIGS:
        with pytest.raises(ListrecError, match="does not score by vectors"):
            listrec.embeddings(workdir)
        return
    exported = listrec.embeddings(workdir)
    results = listrec.load(workdir).recommend(exported.users.user_id)
    user_vectors = np.stack(exported.users.set_index("user_id").vector[results.user_id])
    list_vectors = np.stack(exported.lists.set_index("list_id").vector[results.list_id])
    is_score = np.allclose(np.vecdot(user_vectors, list_vectors), results.score, atol=1e-4)
    assert is_score == exported.is_whole_score == (name in WHOLE_SCORE_CONFIGS)


def test_command_writes_edited_lists_but_no_private_or_withdrawn_one(cli, get_trained_workdir, tmp_path):
    live, output = tmp_path / "live", tmp_path / "vectors"
    listrec.publish(get_trained_workdir("lire"), to=live, force=True)
    listrec.load(live).withdraw("l001")
    listrec.load(live).add_lists({"fresh": ["i001"]})
    command = "embeddings", f"--workdir={live}", f"--output={output}"
    assert cli(*command)[0] == 0
    expected_ids = {*support.make_small_tables()["lists"].list_id, "fresh"} - {support.PRIVATE, "l001"}
    assert set(pd.read_parquet(output / "lists.parquet").list_id) == expected_ids
    assert pq.read_schema(output / "users.parquet").metadata[b"is_whole_score"] == b"false"
    status, _, errors = cli(*command)
    assert status == 1 and "is not empty" in errors
