"""List titles and descriptions as features of Lire+."""

import numpy as np
import pandas as pd
import pytest
import support

import listrec_jax as listrec
from listrec_jax.data import splits
from listrec_jax.evaluation.evaluator import Evaluator
from listrec_jax.experiments import fitting
from listrec_jax.models import registry

GENRES = ["jazz", "metal", "folk", "techno", "opera", "reggae"]


@pytest.fixture(scope="module")
def dataset():
    """Lists with disjoint items, so that only the description shows the genre, which a user keeps to."""
    rng = np.random.default_rng(0)
    lists = np.arange(180)
    follows = [(user, 6 * index + user % 6) for user in range(360) for index in rng.permutation(30)[:6]]
    return listrec.from_frames(
        list_items={"list_id": lists.repeat(3), "item_id": np.arange(3 * len(lists))},
        lists={"list_id": lists, "description": [f"my {GENRES[index % 6]} mix" for index in lists]},
        user_lists=pd.DataFrame(follows, columns=["user_id", "list_id"]),
    )


@pytest.mark.parametrize(("text", "min_auc", "max_auc"), [(True, 0.8, 1), (False, 0, 0.65)])
def test_text_predicts_the_followers_of_lists_without_followers(dataset, text, min_auc, max_auc):
    config = support.make_config("lire_plus", eval__candidates="cold", model__text=text)
    split = splits.split_dataset(dataset, seed=0, cold=True)
    model = registry.build_model(config.model, split.train)
    validation = fitting.make_validation(model, config, Evaluator(split, dataset.catalog, config))
    *_, train_state = fitting.run_rounds(model, config, config.train.rounds, validation)
    assert min_auc < train_state.best_metrics["auc"] < max_auc


def test_list_with_only_text_reaches_the_users_of_its_genre(dataset, tmp_path):
    run = support.train_run("lire_plus", dataset, tmp_path)
    run.add_lists({genre: [] for genre in GENRES}, titles={genre: f"New {genre.upper()}" for genre in GENRES})
    users = np.arange(60)
    results = run.recommend(users, k=1, allow=GENRES)
    assert results.list_id.tolist() == [GENRES[user % 6] for user in users]
    assert np.isfinite(run.recommend(0, k=3, allow=GENRES, variety=0.5).score).all()
    terms = run.explain(0, k=1, allow=GENRES)
    assert terms.groupby("side").value.sum().tolist() == pytest.approx([results.score[0]] * 2, abs=1e-4)
    assert terms.set_index("part").value["its text"] > 0
