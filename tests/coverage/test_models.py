import dataclasses

import jax
import numpy as np
import pyarrow as pa
import pytest
import support

import listrec_jax as listrec
from listrec_jax._internal import csr, parallel
from listrec_jax.coverage import relevance
from listrec_jax.data import splits, topics
from listrec_jax.data.text import Corpus
from listrec_jax.models import coverage, registry
from listrec_jax.retrieval.masks import Mask


def build_model(data=None, **overrides):
    """Returns a `max_credit` model and its prepared state."""
    data = data or splits.build_feedback(support.make_small_dataset())
    model = registry.build_model(support.make_config("max_credit", **overrides).model, data)
    return model, model.prepare_state(model.init(jax.random.key(0)))


def rank_users(model, state, users, k=6):
    histories = model.data.get_histories(np.asarray(users))
    return model.rank_lists(state, histories, Mask(model.data.list_lengths > 0, histories.lists), k)


@pytest.mark.parametrize(
    ("others", "novelty", "diversity"), [(0, 0, 0), (30, 0, 0), ("all", 0, 0), (30, 2, 0.5)]
)
def test_gains_equal_equations(others, novelty, diversity):
    model, state = build_model(model__others=others, model__novelty=novelty, model__diversity=diversity)
    item_topics = state.with_terms.item_topics.astype(float) / 4096
    positions = model.data.item_positions.toarray()
    rank_weights = (positions > 0) / np.log2(np.maximum(positions, 2))

    def compute_objective(weights, is_consumed):
        totals = weights.sum(axis=0)
        return (
            weights.max(axis=0, initial=0).sum()
            + novelty * totals[~is_consumed].sum() ** 0.5
            + diversity * np.sqrt(totals @ item_topics).sum()
        )

    for user, (lists, scores) in enumerate(zip(*rank_users(model, state, range(5)), strict=True)):
        is_consumed = model.data.consumed[[user]].toarray()[0] > 0
        user_topics = np.floor(item_topics[is_consumed].mean(axis=0) * 4096 + 1e-3) / 4096
        affinities = item_topics @ user_topics
        other_items = [item for item in np.argsort(-affinities, kind="stable") if not is_consumed[item]]
        is_relevant = is_consumed.copy()
        is_relevant[other_items[: None if others == "all" else others]] = True
        weights = rank_weights * (is_consumed + affinities) * is_relevant

        eligible = set(range(model.data.list_count)) - set(model.data.follows[[user]].indices)
        for rank, score in enumerate(scores):
            selected = lists[:rank].tolist()
            baseline = compute_objective(weights[selected], is_consumed)
            gains = {
                index: compute_objective(weights[[*selected, index]], is_consumed) - baseline
                for index in eligible - set(selected)
            }
            assert [gains[lists[rank]], max(gains.values())] == pytest.approx(
                [score, score], rel=2e-3, abs=2e-3
            )


@pytest.mark.parametrize(
    "overrides", [{}, {"model__credit": "decay", "model__novelty": 1.0, "model__diversity": 1.0}]
)
def test_batching_and_devices_do_not_change_results(monkeypatch, overrides):
    model, state = build_model(**overrides)
    monkeypatch.setattr(parallel, "MIN_DEVICE_CELLS", 0)
    expected = rank_users(model, state, range(40))
    monkeypatch.setattr(parallel, "MIN_DEVICE_CELLS", 2**40)
    monkeypatch.setattr(coverage, "BATCH_CELLS", 1)
    np.testing.assert_array_equal(rank_users(model, state, range(40)), expected)


@pytest.mark.parametrize(
    "overrides",
    [{"model__topics": 0}, {}, {"model__novelty": 1.0}, {"model__others": "all"}, {"model__others": "50"}],
)
def test_aggregated_lists_give_results_of_explicit_items(monkeypatch, overrides):
    monkeypatch.setattr(relevance, "MIN_AGGREGATED_LENGTH", 10)
    monkeypatch.setattr(coverage, "GAIN_BITS", 20)  # The scale then depends on the number of relevant items.
    data = splits.build_feedback(support.make_small_dataset())
    derived = dataclasses.replace(data, consumed=csr.make_empty(*data.consumed.shape))
    explicit = dataclasses.replace(
        data, consumed=csr.to_binary(data.follows @ data.list_items).sorted_indices()
    )
    histories = derived.get_histories(np.arange(60))
    is_excluded = np.arange(histories.lists.nnz) % 3 > 0  # Some followed lists stay eligible.
    mask = Mask(data.list_lengths > 0, csr.filter_entries(histories.lists, is_excluded))

    model, state = build_model(derived, **overrides)
    actual = model.rank_lists(state, histories, mask, 10)
    model, state = build_model(explicit, **overrides)
    np.testing.assert_array_equal(
        actual, model.rank_lists(state, explicit.get_histories(np.arange(60)), mask, 10)
    )


def test_long_followed_list_is_not_expanded_for_each_follower():
    items = np.arange(5000)
    dataset = listrec.from_frames(
        list_items={"list_id": np.r_[items * 0, 1, 1, 2], "item_id": np.r_[items, 0, 1, 2]},
        user_lists={"user_id": np.arange(20), "list_id": np.zeros(20, int)},
    )
    model, state = build_model(splits.build_feedback(dataset))
    histories = model.data.get_histories(np.arange(20))
    mask = Mask(np.ones(3, bool), histories.lists)
    assert state.without_terms.compute_relevance(histories, mask).values.nnz == 20 * 3
    assert rank_users(model, state, range(20), k=2).scores.tolist() == [[2, 1]] * 20


def test_auto_keeps_the_selection_without_others_and_fills_by_topics():
    model, state = build_model()
    list_count = model.data.list_count
    actual = rank_users(model, state, range(8), k=list_count)
    without_others = rank_users(*build_model(model__others=0), range(8), k=list_count)
    item_topics = state.with_terms.item_topics.astype(np.int64)
    for user in range(8):
        items = model.data.consumed[[user]].indices
        lists = actual.lists[user][actual.lists[user] >= 0]
        shares_items = model.data.list_items[lists][:, items].sum(axis=1) > 0
        count = shares_items.sum()
        assert 0 < count < len(lists) and shares_items[:count].all()
        np.testing.assert_array_equal(lists[:count], without_others.lists[user, :count])
        item_affinities = item_topics @ (item_topics[items].sum(axis=0) // len(items))
        assert (np.diff(model.data.list_items[lists[count:]] @ item_affinities) <= 0).all()


def test_auto_adds_other_items_only_for_users_with_novelty():
    model, state = build_model()
    histories = dataclasses.replace(
        model.data.get_histories(np.arange(2)), objective_weights=np.array([[0.0, 0.0], [2.0, 0.0]])
    )
    actual = model.rank_lists(state, histories, Mask(model.data.list_lengths > 0, histories.lists), 6)
    np.testing.assert_array_equal(actual.scores[0], rank_users(model, state, [0]).scores[0])
    expected = rank_users(*build_model(model__others=50, model__novelty=2.0), [1])
    np.testing.assert_array_equal(actual.scores[1], expected.scores[0])


def test_long_history_is_not_truncated():
    items = np.arange(20_000)
    dataset = listrec.from_frames(
        list_items={"list_id": np.r_[items * 0, items % 90 + 1], "item_id": np.r_[items, items]},
        user_items={"user_id": items * 0, "item_id": items},
    )
    lists, scores = rank_users(*build_model(splits.build_feedback(dataset), model__ordered=False), [0], k=2)
    assert (lists[0, 0], scores[0].tolist()) == (0, [20_000, 0])


@pytest.mark.parametrize(
    "settings", [{"others": "many"}, {"others": "²"}, {"others": -1}, {"gamma": 1.5}, {"credit": "sum"}]
)
def test_invalid_setting_is_rejected(settings):
    with pytest.raises(listrec.ListrecError, match=f"model.{next(iter(settings))}"):
        coverage.CoverageConfig(**settings)


def test_bookclub_gives_known_answers(tmp_path):
    ind_credit, max_credit = (
        support.train_run(name, support.CASES / "bookclub", tmp_path / name)
        for name in ("ind_credit", "max_credit")
    )
    assert ind_credit.recommend("u1", k=2, distinct=False).list_id.tolist() == ["spies", "spies-again"]
    results = max_credit.recommend("u1", k=2)
    assert (results.list_id.tolist(), results.score.tolist()) == (["spies", "poems"], [2, 1])
    with pytest.raises(listrec.ListrecError, match="need item text"):
        max_credit.recommend("u1", novelty=1)


def test_novelty_weight_applies_to_named_user_only(get_trained_workdir):
    run = listrec.load(get_trained_workdir("max_credit"))
    default_scores, weighted_scores = (
        run.recommend(["u001", "u002"], novelty=weight).set_index("user_id").score
        for weight in (None, {"u001": 5})
    )
    assert weighted_scores["u001"].sum() > default_scores["u001"].sum()
    assert weighted_scores["u002"].tolist() == default_scores["u002"].tolist()


def test_topics_are_deterministic_and_separate_themes():
    themes = ["航海日记帆船", "дракон меч замок", "ψωμί λάδι ελιά", "comet orbit rocket", "बाघ हाथी मोर"]
    first, second = (
        topics.compute_item_topics(Corpus(pa.array([*themes * 500, None])), 10, 1) for _ in range(2)
    )
    np.testing.assert_array_equal(first, second)
    assert not first[-1].any()  # The last item has no text.
    similarities = first[:-1].reshape(500, 5, 10).mean(axis=0) @ first[:5].T
    assert np.trace(similarities) > 0.7 * similarities.sum()


def test_thesis_protocol_is_reported_under_its_own_name(tmp_path):
    dataset = support.make_small_dataset()
    without_follows = dataclasses.replace(dataset, follows=dataset.follows.select_rows(slice(0)))
    held_out, thesis = (
        support.train_run("max_credit", without_follows, tmp_path / name, eval__protocol=name).metrics
        for name in ("held_out", "thesis")
    )
    assert "test" not in thesis and "auc" not in held_out["test"]
    assert thesis["thesis"]["graded_ndcg@10"] > held_out["test"]["graded_ndcg@10"] > 0
