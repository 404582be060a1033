"""ALS beside `implicit`, with the same dimension, weights and number of sweeps.

Each side is timed from the sparse matrix to the trained vectors, after a first run that compiles. `implicit`
uses its CUDA code where it has that.
"""

import functools

import implicit
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits
from timing import KEY, parse_options, print_header, print_row, time_interleaved

import listrec_jax as listrec
from listrec_jax.data import splits
from listrec_jax.data.interactions import Feedback
from listrec_jax.models.baselines.als import Als, AlsConfig, AlsParams

SWEEP_COUNT = 15


def fit_als(data: Feedback, config: AlsConfig) -> AlsParams:
    model = Als(data, config)
    return model.advance(KEY, model.init(KEY))[0]


def fit_implicit(data: Feedback, config: AlsConfig) -> implicit.recommender_base.RecommenderBase:
    # As implicit advises: it runs its own threads, and those of BLAS would slow it down.
    with threadpool_limits(1, "blas"):
        model = implicit.als.AlternatingLeastSquares(
            config.dim, config.l2, 1 + config.alpha, iterations=config.epochs, random_state=0
        )
        model.fit(csr_matrix(data.follows), show_progress=False)
    return model


def print_timings(name: str, data: Feedback, dims: list[int]) -> None:
    print_header(f"ALS, {SWEEP_COUNT} sweeps", "follows", "dimension", "seconds", "implicit", "ratio")
    for dim in dims:
        config = AlsConfig(dim=dim, epochs=SWEEP_COUNT)
        seconds, implicit_seconds = time_interleaved(
            functools.partial(fit_als, data, config), functools.partial(fit_implicit, data, config), repeats=3
        )
        print_row(name, f"{data.follows.nnz:,}", dim, seconds, implicit_seconds, implicit_seconds / seconds)


def main() -> None:
    options = parse_options(__doc__, users=[50_000], dims=[32])
    if options.data:
        youshu = splits.split_dataset(listrec.read(options.data / "youshu"), seed=0).train
        print_timings("Youshu", youshu, options.dims)
    for user_count in options.users:
        sizes = {"users": user_count, "lists": user_count // 5, "lists_per_user": 20, "items_per_user": 1}
        data = splits.build_feedback(listrec.generate(**sizes, list_length=5).dataset())
        print_timings(f"{user_count:,} generated users", data, options.dims)


if __name__ == "__main__":
    main()
