"""BPR beside `implicit`'s, and Lire's list step beside BPR's."""

import functools
import itertools
import time

import implicit
import jax
import numpy as np
from jax.tree_util import Partial
from scipy.sparse import csr_array, csr_matrix
from timing import KEY, parse_options, print_header, print_row, time_interleaved

import listrec_jax as listrec
from listrec_jax._internal import csr
from listrec_jax.data import splits
from listrec_jax.models import registry
from listrec_jax.models.bpr import BprConfig, BprParams, compute_bpr_loss, train_bpr_round
from listrec_jax.models.embedding import init_embeddings
from listrec_jax.models.lire.training import LireData, LireParams, train_list_phase
from listrec_jax.models.pairwise import run_round
from listrec_jax.training import TripleSampler, train_pairwise
from listrec_jax.training.pairwise import choose_batch_size

DIMENSIONS = (16, 64)
DEFAULTS = BprConfig()
AUC_USER_COUNT = 1000


def train_epochs(
    key: jax.Array, params: BprParams, sampler: TripleSampler, pair_count: int, epochs: int, step_size: float
) -> BprParams:
    loss, batch_size = Partial(compute_bpr_loss, l2=DEFAULTS.l2), choose_batch_size(pair_count)
    return train_pairwise(
        key, params, sampler, loss, epochs=epochs, batch_size=batch_size, step_size=step_size
    ).params


def fit_bpr(pairs: csr_array, dim: int, epochs: int) -> BprParams:
    """Like `fit_implicit_bpr`, it starts from the matrix, so the setup is included."""
    params = BprParams(*init_embeddings(KEY, dim, *pairs.shape))
    return train_epochs(KEY, params, TripleSampler.from_csr(pairs), pairs.nnz, epochs, DEFAULTS.step_size)


def fit_implicit_bpr(pairs: csr_array, dim: int, epochs: int) -> implicit.recommender_base.RecommenderBase:
    use_gpu = jax.default_backend() == "gpu"
    model = implicit.bpr.BayesianPersonalizedRanking(dim, iterations=epochs, use_gpu=use_gpu, random_state=0)
    model.fit(csr_matrix(pairs), show_progress=False)
    return model


def benchmark_throughput(inputs: dict[str, csr_array], min_epochs: int = 5) -> None:
    print_header("BPR on", "dimension", "million pairs/s", "implicit", "ratio")
    for (name, pairs), dim in itertools.product(inputs.items(), DIMENSIONS):
        epochs = max(min_epochs, 5_000_000 // pairs.nnz)
        fits = (functools.partial(fit, pairs, dim, epochs) for fit in (fit_bpr, fit_implicit_bpr))
        seconds, peer_seconds = time_interleaved(*fits, repeats=3)
        million_pairs = pairs.nnz * epochs / 1e6
        print_row(name, dim, million_pairs / seconds, million_pairs / peer_seconds, peer_seconds / seconds)


def benchmark_time_to_auc(pairs: csr_array) -> None:
    is_held_out = np.random.default_rng(0).random(pairs.nnz) < 0.1
    train_pairs, held_out = csr.filter_entries(pairs, ~is_held_out), csr.filter_entries(pairs, is_held_out)

    def compute_auc(user_embeddings: np.ndarray, item_embeddings: np.ndarray) -> float:
        correct_count = triple_count = 0
        for user, scores in enumerate(user_embeddings[:AUC_USER_COUNT] @ item_embeddings.T):
            negative_scores = np.delete(scores, csr.get_row(pairs, user)[0])
            is_correct = scores[csr.get_row(held_out, user)[0], None] > negative_scores
            correct_count, triple_count = correct_count + is_correct.sum(), triple_count + is_correct.size
        return float(correct_count / triple_count)

    def train_to_auc(target_auc: float, dim: int, step_size: float) -> tuple[float, int | str]:
        """Returns the seconds, with compilation and without evaluation, and the epochs."""
        jax.clear_caches()
        start_time, seconds = time.perf_counter(), 0.0
        params = BprParams(*init_embeddings(KEY, dim, *pairs.shape))
        sampler = jax.device_put(TripleSampler.from_csr(train_pairs))
        for epoch in range(1, 101):
            params = train_epochs(
                jax.random.fold_in(KEY, epoch), params, sampler, train_pairs.nnz, 1, step_size
            )
            embeddings = jax.device_get((params.user_embeddings, params.list_embeddings))
            seconds += time.perf_counter() - start_time
            if compute_auc(*embeddings) >= target_auc:
                return seconds, epoch
            start_time = time.perf_counter()
        return np.inf, "over 100"

    print_header(
        "dimension", "implicit's final AUC", "its seconds", "our step", "our seconds", "epochs", "ratio"
    )
    for dim in DIMENSIONS:
        start_time = time.perf_counter()
        peer = fit_implicit_bpr(train_pairs, dim, 100)
        peer_seconds = time.perf_counter() - start_time
        peer_auc = compute_auc(peer.user_factors, peer.item_factors)
        for step_size in (listrec.load_config("lire:thesis").model.step_size, DEFAULTS.step_size):
            seconds, epochs = train_to_auc(peer_auc, dim, step_size)
            print_row(dim, peer_auc, peer_seconds, step_size, seconds, epochs, peer_seconds / seconds)


def run_list_phase(
    key: jax.Array, params: LireParams, data: tuple[LireData, jax.Array]
) -> tuple[LireParams, dict[str, jax.Array]]:
    return train_list_phase(key, params, *data)[0], {}


def benchmark_list_step() -> None:
    print_header("items in each list", "Lire's list step ÷ BPR's")
    for length in (10, 5000):
        rng, lists = np.random.default_rng(0), np.repeat(np.arange(1000), length)
        dataset = listrec.from_frames(
            list_items={"list_id": lists, "item_id": (np.arange(len(lists)) + 7 * lists) % 20_000},
            user_lists={
                "user_id": rng.integers(20_000, size=400_000),
                "list_id": rng.integers(1000, size=400_000),
            },
        )
        config = listrec.load_config("lire", {"model.epochs": 25})
        model = registry.build_model(config.model, splits.build_feedback(dataset))
        params = model.init(KEY).replace(depths=rng.integers(1, model.max_depths + 1).astype(np.int32))
        pooled_embeddings = jax.device_put(model.layout.pool_items(params.item_embeddings))
        bpr_params = BprParams(params.user_embeddings, params.list_embeddings)
        lire_seconds, bpr_seconds = time_interleaved(
            functools.partial(run_round, run_list_phase, KEY, params, (model.round_data, pooled_embeddings)),
            functools.partial(run_round, train_bpr_round, KEY, bpr_params, model.round_data.list_phase),
            repeats=3,
        )
        print_row(length, lire_seconds / bpr_seconds)


if __name__ == "__main__":
    options = parse_options(__doc__, parts=["throughput", "auc", "lists"])
    generated = listrec.generate(users=70_000, items=50_000, items_per_user=33).dataset()
    generated_pairs = splits.build_feedback(generated).consumed
    inputs = {f"{generated_pairs.nnz:,} generated pairs": generated_pairs}
    if options.data:
        inputs["Youshu's user–item pairs"] = splits.build_feedback(
            listrec.read(options.data / "youshu")
        ).consumed
    if "throughput" in options.parts:
        benchmark_throughput(inputs)
    if "auc" in options.parts:
        benchmark_time_to_auc(generated_pairs)
    if "lists" in options.parts:
        benchmark_list_step()
