import pytest
import support
from support import REAL

import listrec_jax as listrec

pytestmark = support.needs_real_data


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("glb", (0.2032, 0.1140, 0.8365)),
        ("ppop", (0.1765, 0.1013, 0.8261)),
        ("pif", (0.0966, 0.0501, 0.8186)),
    ],
)
def test_youshu_baselines(tmp_path, name, expected):
    test = support.train_run(name, REAL / "youshu", tmp_path).metrics["test"]
    # PPOP's recall is 0.1765 or 0.1770, depending on how ties between equally popular lists are broken.
    assert (test["recall@20"], test["ndcg@20"], test["auc"]) == pytest.approx(expected, abs=6e-4)


@pytest.mark.parametrize(
    ("path", "counts"),
    [
        ("spotify", {"users": 10_183, "lists": 7_787, "items": 49_434}),
        ("citeulike", {"users": 7_947, "lists": 4_222, "items": 25_975}),
        (
            "stack-exchange/beer.stackexchange.com.7z",
            {"users": 1140, "lists": 153, "user_items": 3215, "list_items": 2027},
        ),
        ("stack-exchange/cardano", {"users": 699, "lists": 224, "user_items": 2440, "list_items": 2408}),
    ],
)
def test_counts(path, counts):
    assert counts.items() <= listrec.read(REAL / path).counts.items()
