"""Times `recommend`: for all users against `implicit`, for one user, and with variety."""

import dataclasses
import functools
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.sparse import csr_matrix
from timing import parse_options, print_header, print_row, time_call, time_interleaved, train_one_round

import listrec_jax as listrec
from listrec_jax._internal import csr
from listrec_jax.data import splits
from listrec_jax.data.dataset import TRAIN
from listrec_jax.evaluation.metrics import compute_metrics_at_k
from listrec_jax.models import registry
from listrec_jax.storage.run_directory import RunDirectory, RunHeader

K = 20
USER_COUNT = 50_000
WARMUP_USER_COUNT = 2500  # Enough to compile the same shapes as all users need.
SAMPLE_STRIDE = 40  # Single requests are timed for every 40th user.


def compare_with_implicit(list_count: int, epoch_count: int) -> None:
    """Lire ranks from one table for each browsing depth, and `implicit` from one of these tables.

    After a few epochs the embeddings are still nearly random, which is the worst case for pruning by norm.
    """
    import implicit
    from threadpoolctl import threadpool_limits

    dataset = listrec.generate(
        users=USER_COUNT, lists=list_count, list_length=37, items_per_user=17
    ).dataset()
    artifact = train_one_round("lire", dataset, {"model.epochs": epoch_count})
    run = listrec.Recommender(artifact, Path())
    users = np.arange(artifact.data.user_count)
    model = registry.build_model(artifact.settings, artifact.data)
    scores = model.score(model.prepare_state(artifact.state), artifact.data.get_histories(users))
    peer = implicit.als.AlternatingLeastSquares(scores.table.shape[1], use_gpu=False)
    peer.user_factors = np.array(scores.queries)
    peer.item_factors = np.asarray(scores.table)[scores.table_rows(1)]
    follows = csr_matrix(artifact.data.follows)

    def time_peer(user_count: int, blas_thread_count: int | None) -> float:
        with threadpool_limits(blas_thread_count, "blas"):
            return time_call(lambda: peer.recommend(users[:user_count], follows[:user_count], N=K))

    # Both sides warm up on a sample, on which `implicit` also gets its faster number of BLAS threads.
    run.recommend(run.users[:WARMUP_USER_COUNT], k=K)
    blas_thread_count = min((None, 1), key=functools.partial(time_peer, WARMUP_USER_COUNT))
    recommend_all = functools.partial(run.recommend, all_users=True, k=K)
    timings = [(time_call(recommend_all), time_peer(len(users), blas_thread_count)) for _ in range(3)]
    seconds, peer_seconds = np.median(timings, axis=0)
    print_row(list_count, epoch_count, len(users), seconds, peer_seconds, peer_seconds / seconds)


def time_single_requests(dataset: listrec.Dataset, output_directory: Path) -> None:
    consumed = splits.build_feedback(dataset).consumed
    histories = [
        dataset.catalog.items.ids.take(csr.get_row(consumed, user)[0]).to_pylist()
        for user in range(0, consumed.shape[0], SAMPLE_STRIDE)
    ]
    print_header("model", "known user, ms", "new user, ms", "cold command, s")
    for name in ("lire", "lire_plus", "max_credit"):
        directory = RunDirectory(output_directory / name)
        directory.save_artifact(train_one_round(name, dataset))
        directory.write_header(RunHeader(dataset.fingerprint, finished=True))
        run = listrec.load(directory.path)
        known_times = [
            time_call(functools.partial(run.recommend, user)) for user in run.users[::SAMPLE_STRIDE]
        ]
        new_times = [time_call(functools.partial(run.recommend, items=history)) for history in histories]
        command = [sys.executable, "-m", "listrec_jax.cli", "recommend"]
        command += [f"--workdir={directory.path}", f"--users={run.users[0]}"]
        run_command = functools.partial(subprocess.run, command, check=True, capture_output=True)
        (command_seconds,) = time_interleaved(run_command, repeats=1)
        print_row(
            name, 1000 * statistics.median(known_times), 1000 * statistics.median(new_times), command_seconds
        )


def evaluate_variety(dataset: listrec.Dataset) -> None:
    """Evaluates on the validation split, with a run that knows only the training follows."""
    split = splits.split_dataset(dataset, seed=0)
    follows = dataset.follows.select_rows(dataset.follows.split_indices == TRAIN)._replace(split_indices=None)
    artifact = train_one_round(
        "lire_plus", dataclasses.replace(dataset, follows=follows), {"model.steps": 100}
    )
    run = listrec.Recommender(artifact, Path())
    ground_truth = split.ground_truth["validation"]
    users = np.flatnonzero(csr.count_per_row(ground_truth))
    user_ids = dataset.catalog.users.ids.take(users).to_pylist()
    list_items = split.train.list_items
    followed_items = split.train.follows[users] @ list_items

    print_header("variety", "Recall@20", "fraction of recommended items that are new", "ms per user")
    for variety in (0, 0.2, 0.5, 0.8):
        start = time.perf_counter()
        results = run.recommend(user_ids, k=K, variety=variety)
        seconds = time.perf_counter() - start
        ranked = results.list_id.map(dataset.catalog.lists.index).to_numpy(int).reshape(-1, K)
        recommended_items = csr.from_rows(ranked.tolist(), list_items.shape[0]) @ list_items
        new_counts = csr.count_per_row(recommended_items + followed_items) - csr.count_per_row(followed_items)
        print_row(
            variety,
            compute_metrics_at_k(ranked, ground_truth[users], K)["recall"].mean(),
            (new_counts / recommended_items.sum(axis=1)).mean(),
            1000 * seconds / len(users),
        )


if __name__ == "__main__":
    options = parse_options(
        __doc__, parts=["bulk", "single", "variety"], lists=[5000, 100_000], epochs=[3, 40]
    )
    if "bulk" in options.parts:
        print_header("lists", "epochs", "users", "top 20 for all, s", "implicit, s", "ratio")
        for list_count, epoch_count in itertools.product(options.lists, options.epochs):
            compare_with_implicit(list_count, epoch_count)
    if options.data and "single" in options.parts:
        with tempfile.TemporaryDirectory() as directory:
            time_single_requests(listrec.read(options.data / "youshu"), Path(directory))
    if options.data and "variety" in options.parts:
        evaluate_variety(listrec.read(options.data / "youshu"))
