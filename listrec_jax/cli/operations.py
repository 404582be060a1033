"""Runs `evaluate`, `publish` and `embeddings`, and writes their results."""

from argparse import Namespace

import listrec_jax as listrec
from listrec_jax._internal.logs import logger
from listrec_jax.cli.output import format_table, write_metrics, write_output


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
