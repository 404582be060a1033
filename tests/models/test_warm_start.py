"""A transferred state gives each id the parameters that it had, whatever its index has become."""

import jax
import nights
import numpy as np
import pytest
import support

import listrec_jax as listrec
from listrec_jax.data import splits
from listrec_jax.data.id_matching import CatalogMapping, IndexMapping
from listrec_jax.models import registry, warm_start
from listrec_jax.models.base import Model
from listrec_jax.models.warm_start import transfer_arrays
from listrec_jax.storage.run_directory import load_finished_artifact

KEY = jax.random.PRNGKey(1)
ITERATIVE_MODELS = [
    name
    for name, model in registry.REGISTRY.items()
    if model.advance is not Model.advance and not hasattr(model, "replaces") and name in support.CONFIGS
]


def compute_scores(model, state, catalog, user_ids, list_ids):
    users = np.array([catalog.users.index[user_id] for user_id in user_ids])
    scores = support.compute_all_scores(model, state, model.data.get_histories(users))
    return scores[:, [catalog.lists.index[list_id] for list_id in list_ids]]


@pytest.mark.parametrize("name", ITERATIVE_MODELS)
def test_transfer_keeps_the_scores_when_indices_shift(get_trained_workdir, name):
    """The second data set lacks a user, a list and an item, and has one more of each."""
    artifact = load_finished_artifact(get_trained_workdir(name))
    renamed_ids = {nights.NEW_USER: "z", nights.NEW_LIST: "z", nights.NEW_ITEM: "z"}
    dataset = listrec.from_frames(
        **{key: table.replace(renamed_ids) for key, table in support.make_small_tables().items()}
    )
    model = registry.build_model(artifact.settings, splits.build_feedback(dataset))
    mapping = CatalogMapping.from_catalogs(artifact.catalog, dataset.catalog)
    state = warm_start.transfer_state(
        model, KEY, warm_start.PreviousState(artifact.state, mapping, artifact.data)
    )

    ids = [vocabulary.ids.to_pylist()[10:-1] for vocabulary in (dataset.catalog.users, dataset.catalog.lists)]
    previous_model = registry.build_model(artifact.settings, artifact.data)
    expected = compute_scores(previous_model, artifact.state, artifact.catalog, *ids)
    scores = compute_scores(model, model.strip_optimizer_state(state), dataset.catalog, *ids)
    assert np.corrcoef(scores.ravel(), expected.ravel())[0, 1] > 0.95


@pytest.mark.parametrize("name", ["lire_plus", "lire", "lightgcn"])
def test_update_keeps_most_results_and_knows_the_new_ids(get_trained_workdir, tmp_path, name):
    tables = {
        key: table.replace({nights.NEW_USER: "z", nights.NEW_LIST: "z"})
        for key, table in support.make_small_tables().items()
    }
    run = support.train_run(
        name, listrec.from_frames(**tables), tmp_path, train__init_from=get_trained_workdir(name)
    )
    assert run.metrics["init_from"]["warm_start"] and len(run.metrics["curve"]) == 1
    assert nights.NEW_USER not in run.users and run.recommend("z").source.iloc[0] != "popular"
    before, after = (
        nights.get_pairs(source.recommend(run.users[10:-1]))
        for source in (listrec.load(get_trained_workdir(name)), run)
    )
    assert len(before & after) > 0.7 * len(before)


def test_registered_pairwise_model_is_matched_by_id(monkeypatch, tmp_path):
    def init_params(key, data, *, dim=4):
        user_key, list_key = jax.random.split(key)
        return {
            "user_embeddings": jax.random.normal(user_key, (data.user_count, dim)),
            "list_embeddings": jax.random.normal(list_key, (data.list_count, dim)),
        }

    def compute_loss(user, positive, negative):
        return jax.nn.softplus(user @ negative - user @ positive)

    monkeypatch.setattr(registry, "REGISTRY", dict(registry.REGISTRY))
    config = listrec.register_pairwise("custom", init_params, compute_loss)
    settings = {"train.rounds": 1, "model.step_size": 0, "report.enabled": False, "refit": False}
    old = listrec.train(config, nights.make_old_dataset(), workdir=tmp_path / "old", settings=settings)
    settings |= {"train.init_from": old.workdir, "seed": 1}
    new = listrec.train(config, nights.make_new_dataset(), workdir=tmp_path / "new", settings=settings)
    rows = [new.users.index(user_id) for user_id in old.users]
    np.testing.assert_array_equal(new.params["user_embeddings"][rows], old.params["user_embeddings"])


def test_equal_counts_are_resolved_by_name_or_refused():
    identity, swap = (IndexMapping(np.array(order), np.array(order)) for order in ([0, 1], [1, 0]))
    mapping = CatalogMapping(users=identity, lists=swap, items=identity)

    def transfer_table(name):
        return transfer_arrays(
            {name: np.zeros(2)}, warm_start.PreviousState({name: np.arange(2.0)}, mapping, data=None)
        )[name].tolist()

    assert (transfer_table("user_biases"), transfer_table("list_biases")) == ([0, 1], [1, 0])
    with pytest.raises(warm_start.IncompatibleStateError, match="equally many"):
        transfer_table("biases")


@pytest.mark.parametrize(("steps", "expected_epoch_count"), [(1, 2), (1000, None)])
def test_lire_plus_update_has_at_least_two_epochs(steps, expected_epoch_count):
    config = support.make_config("lire_plus", model__steps=steps, model__batch_size=1)
    dataset = support.make_small_dataset()
    model = registry.build_model(config.model, splits.build_feedback(dataset))
    mapping = CatalogMapping.from_catalogs(dataset.catalog, dataset.catalog)
    previous = warm_start.PreviousState(None, mapping, model.data)
    step_count = model.adapt_to_update(previous, 0.02).round_settings.step_count
    if expected_epoch_count is None:
        assert step_count == model.round_settings.step_count
    else:
        assert step_count == expected_epoch_count * len(model.follow_counts)
