"""Models made by `register_pairwise`, and what a registered `Model` subclass can rely on."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import support

import listrec_jax as listrec
from listrec_jax._internal import csr
from listrec_jax.losses import compute_bpr_log_posterior
from listrec_jax.models import registry
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.top_k import rank_top_k
from listrec_jax.training import TripleSampler, train_pairwise

QUICK = {"train.rounds": 3, "report.enabled": False, "refit": False}


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(registry, "REGISTRY", dict(registry.REGISTRY))


def sample_table(seed, *shape):
    return 0.1 * np.random.default_rng(seed).standard_normal(shape, np.float32)


def init_params(key, data, *, dim=12):
    return {
        "user_embeddings": sample_table(0, data.user_count, dim),
        "list_embeddings": sample_table(1, data.list_count, dim),
    }


def compute_bpr_loss(user, positive, negative, *, l2):
    return -compute_bpr_log_posterior(user, positive, negative, l2=l2)


def compute_hinge_loss(user, positive, negative, *, margin=1.0):
    return jax.nn.relu(margin - user @ positive + user @ negative) + 0.02 * (
        user @ user + positive @ positive
    )


def compute_distance_score(user, list_embedding):
    return -jnp.sum((user - list_embedding) ** 2)


def compute_distance_loss(user, positive, negative):
    return jax.nn.softplus(compute_distance_score(user, negative) - compute_distance_score(user, positive))


def init_item_params(key, data, *, dim=12):
    return {
        "users": sample_table(0, data.user_count, dim),
        "items": {"table": sample_table(1, data.item_count, dim)},
    }


def build_item_features(data):
    return np.array(
        [np.resize(csr.get_row(data.list_items, index)[0], 6) for index in range(data.list_count)]
    )


def select_item_rows(params, features, users, lists):
    return params["users"][users], params["items"]["table"][features[lists]]


def compute_item_score(user, items):
    return user @ items.mean(axis=0)


def compute_item_loss(user, positive, negative, *, l2):
    return compute_bpr_loss(user, positive.mean(axis=0), negative.mean(axis=0), l2=l2)


def init_bilinear_params(key, data, *, dim=12):
    return init_params(key, data, dim=dim) | {
        "shared": {"matrix": np.eye(dim, dtype=np.float32), "scale": np.float32(1)}
    }


def compute_bilinear_score(user, list_embedding, shared):
    return shared["scale"] * user @ shared["matrix"] @ list_embedding


def compute_bilinear_loss(user, positive, negative, shared, *, l2):
    margin = compute_bilinear_score(user, positive - negative, shared)
    return jax.nn.softplus(-margin) + l2 * (
        user @ user + positive @ positive + (shared["matrix"] ** 2).sum() / 10
    )


MODELS = {
    "bilinear": (
        init_bilinear_params,
        compute_bilinear_loss,
        {"compute_score": compute_bilinear_score, "optimizer": optax.adam},
    ),
    "hinge": (init_params, compute_hinge_loss, {}),
    "distance": (init_params, compute_distance_loss, {"compute_score": compute_distance_score}),
    "items": (
        init_item_params,
        compute_item_loss,
        {
            "compute_score": compute_item_score,
            "select_rows": select_item_rows,
            "build_features": build_item_features,
        },
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_from_functions_learns_serves_folds_in_and_explains(name, tmp_path):
    *functions, hooks = MODELS[name]
    config = listrec.register_pairwise(name, *functions, **hooks)
    listrec.train(
        config, support.make_small_dataset(), workdir=tmp_path, settings=QUICK | {"model.step_size": 0.01}
    )
    run = listrec.load(tmp_path)
    assert run.metrics["test"]["auc"] > 0.6
    follows = support.make_small_tables()["user_lists"].query("user_id == 'u017'").list_id.tolist()
    assert len(set(run.recommend(lists=follows).list_id) & set(run.recommend("u017", k=30).list_id)) >= 5
    for request in ({"users": "u017"}, {"lists": follows}):
        parts = run.explain(**request, k=4)
        assert set(parts.query("kind == 'list'").part_id) == set(follows) - {support.PRIVATE}
        for _, side in parts.groupby("side"):
            np.testing.assert_allclose(
                side.groupby("rank").value.sum(), run.recommend(**request, k=4).score, atol=1e-3
            )
    named_ids = run.recommend(lists=follows, k=50, explain=True).reason_ids.explode().dropna()
    assert len(named_ids) and set(named_ids) <= set(follows) - {support.PRIVATE}
    if hooks:
        with pytest.raises(listrec.ListrecError, match="popularity_weight"):
            run.recommend("u017", popularity_weight=0)
    else:
        assert not run.recommend("u017", popularity_weight=0).equals(run.recommend("u017"))
    np.testing.assert_allclose(
        run.recommend(run.users[:20]).score[:10], run.recommend(run.users[0]).score, atol=1e-4
    )


def test_optimizer_state_is_resumed(tmp_path):
    *functions, hooks = MODELS["bilinear"]
    config = listrec.register_pairwise("bilinear", *functions, **hooks)
    settings = QUICK | {"train.checkpoint_seconds": 0, "model.epochs": 2, "model.step_size": 0.01}
    train = functools.partial(listrec.train, config, support.make_small_dataset(), settings=settings)
    with support.interrupt_after_checkpoint(), pytest.raises(KeyboardInterrupt):
        train(workdir=tmp_path / "resumed")
    params = train(workdir=tmp_path / "resumed").params
    chex.assert_trees_all_equal(params, train(workdir=tmp_path / "whole").params)
    assert params["shared"]["scale"] != 1


@pytest.mark.parametrize("device_count", [1, 3])
def test_shared_parameter_gets_the_gradient_of_the_whole_batch(device_count):
    """`vmap` gives the axis that devices would. The loss is linear, so each triple has the gradient 1."""
    sampler = TripleSampler.from_csr(csr.from_rows([[0]] * 64, 2))
    params = {
        "user_embeddings": jnp.zeros((64, 1)),
        "list_embeddings": jnp.zeros((2, 1)),
        "shared": jnp.zeros(()),
    }

    def train_shared(optimizer):
        options = {"batch_size": 64, "step_size": 0.5, "optimizer": optimizer, "axis_name": "devices"}
        train = functools.partial(
            train_pairwise, jax.random.key(0), params, sampler, lambda *rows: rows[3], **options
        )
        return jax.vmap(train, axis_name="devices", axis_size=device_count)().params["shared"]

    np.testing.assert_allclose(train_shared(optax.sgd(0.5)), -0.5 * 64)
    np.testing.assert_allclose(train_shared(None), -0.5 * 16)  # Scaled down, like a frequent row.


def test_keyword_parameters_are_validated_settings(tmp_path):
    config = listrec.register_pairwise("hinge", init_params, compute_hinge_loss)
    assert config.model.to_dict() == {
        "name": "hinge",
        "step_size": 0.05,
        "batch_size": 0,
        "epochs": 40,
        "negative_pool": 1,
        "dim": 12,
        "margin": 1.0,
    }
    with pytest.raises(listrec.ListrecError, match=r"model\.dim must be at least 1"):
        listrec.train(config, support.make_small_dataset(), workdir=tmp_path, settings={"model.dim": 0})
    with pytest.raises(listrec.ListrecError, match="`scale` needs a number"):
        listrec.register_pairwise("other", init_params, lambda *rows, scale: 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compute_loss": compute_distance_loss}, "pass that as `compute_score`"),
        ({"compute_loss": compute_bpr_log_posterior}, "negate a log-posterior"),
        (
            {"init_params": lambda key, data: init_params(key, data) | {"user_embeddings": np.ones((3, 12))}},
            "too few rows",
        ),
        (
            {
                "select_rows": lambda params, _, users, lists: (
                    params["user_embeddings"][users],
                    params["list_embeddings"][(lists + users[:, None]) % 120],
                )
            },
            "must not depend on `users`",
        ),
    ],
)
def test_a_model_that_would_be_served_wrongly_is_refused(tmp_path, changes, message):
    config = listrec.register_pairwise(
        "wrong", **{"init_params": init_params, "compute_loss": compute_bpr_loss} | changes
    )
    with pytest.raises(listrec.ListrecError, match=message):
        listrec.train(config, support.make_small_dataset(), workdir=tmp_path, settings=QUICK)


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_an_unknown_user_never_gets_a_known_users_row(tmp_path, to_array):
    @listrec.register
    @dataclasses.dataclass(frozen=True, eq=False)
    class ByIndex(listrec.Model):
        name = "by_index"

        def init(self, key):
            return init_params(key, self.data)

        def score(self, state, histories):
            queries = to_array(state["user_embeddings"])[histories.users]
            return listrec.Scores(np.asarray(queries), state["list_embeddings"])

    config = listrec.load_config("default", QUICK)
    config.model.name = "by_index"
    run = listrec.train(config, support.make_small_dataset(), workdir=tmp_path)
    assert len(run.recommend("u001")) == 10
    with pytest.raises(listrec.ListrecError, match=r"histories\.users"):
        run.recommend(lists=["l001"])


def compute_scaled_cosine(user, list_embedding):
    return user @ list_embedding / jnp.sqrt((user @ user + 1e-6) * (list_embedding @ list_embedding)) / 0.05


def test_fold_in_has_results_where_the_sigmoid_is_tiny(tmp_path):
    def compute_loss(user, positive, negative):
        margin = compute_scaled_cosine(user, positive) - compute_scaled_cosine(user, negative)
        return -jnp.log(jax.nn.sigmoid(margin))

    config = listrec.register_pairwise(
        "cosine", init_params, compute_loss, compute_score=compute_scaled_cosine
    )
    settings = QUICK | {"model.step_size": 0.001}
    run = listrec.train(config, support.make_small_dataset(), workdir=tmp_path, settings=settings)
    histories = {f"new {index}": [f"l{index:03}", f"l{index + 40:03}"] for index in range(20)}
    results = run.recommend(lists=histories)
    assert len(results) == 200 and np.isfinite(results.score).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("user_count", [1, 3])
@pytest.mark.parametrize("field", ["queries", "table", "local"])
def test_score_that_is_not_finite_is_an_error(value, user_count, field):
    arrays = {
        "queries": np.ones((user_count, 2)),
        "table": np.ones((4, 2)),
        "local": np.ones((user_count, 4)),
    }
    arrays[field][0, 0] = value
    scores = listrec.Scores(arrays["queries"], arrays["table"], arrays["local"].__getitem__)
    with pytest.raises(listrec.ListrecError, match="NaN or infinite"):
        rank_top_k(scores, Mask(np.ones(4, bool), csr.make_empty(user_count, 4)), np.arange(4), 2)
