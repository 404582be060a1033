"""Runs `evaluate`, `publish`, `embeddings`, `record` and `erase`, and writes their results."""

from argparse import Namespace

import listrec_jax as listrec
from listrec_jax._internal.logs import logger
from listrec_jax.cli import id_files
from listrec_jax.cli.output import format_table, write_metrics, write_output
from listrec_jax.data.tasks import RECOMMEND_LISTS
from listrec_jax.errors import ListrecError


def run_evaluate(options: Namespace) -> None:
    write_metrics(listrec.evaluate(options.workdir, settings=options.settings).metrics)


def run_publish(options: Namespace) -> None:
    limits = {
        name: value
        for name in ("max_shrinkage", "max_change", "significance")
        if (value := getattr(options, name)) is not None
    }
    publication = listrec.publish(
        options.workdir, to=options.to, force=options.force, rollback=options.rollback, **limits
    )
    if len(publication.checks):
        write_output(format_table(publication.checks))
    logger.info("version %d is live in %s", publication.version, options.to)


def run_embeddings(options: Namespace) -> None:
    result = listrec.embeddings(options.workdir, options.output)
    tables = {"user": result.users, "list": result.lists, "item": result.items}
    logger.info(
        "wrote %s to %s; their dot product is %s",
        " and ".join(f"{len(table):,} {kind} vectors" for kind, table in tables.items() if table is not None),
        options.output,
        "the whole score" if result.is_whole_score else "not the whole score",
    )


def run_record(options: Namespace) -> None:
    listrec.load(options.workdir).record_events(options.events_file)
    logger.info("stored the events of %s", options.events_file)


def run_erase(options: Namespace) -> None:
    if not (user_ids := id_files.collect_ids("users", options.users, options.users_file, RECOMMEND_LISTS)):
        raise ListrecError("--users or --users_file must name at least one user")
    listrec.load(options.workdir).erase_users(user_ids)
    logger.info(
        "erased users: %s; the next publish removes them from the models' files", f"{len(user_ids):,}"
    )
