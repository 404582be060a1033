"""Parses SQLAlchemy URLs, and keeps their passwords out of everything that is shown or stored."""

import os
import re
from pathlib import Path

import sqlalchemy as sa

from listrec_jax._internal import buckets
from listrec_jax._internal.extras import import_extra
from listrec_jax.errors import ListrecError

POSTGRESQL = "postgresql"
_SCHEME = re.compile(r"([a-z][a-z0-9_+]+)://")
_SECRET_KEY = re.compile(r"password|passwd|pwd|secret|token|odbc_connect", re.IGNORECASE)
_OTHER_SCHEMES = (*buckets.SCHEMES, "http", "https", "ftp", "file")


def is_database_url(path: str | os.PathLike[str]) -> bool:
    scheme = _SCHEME.match(os.fspath(path))
    return scheme is not None and scheme[1] not in _OTHER_SCHEMES


def parse_url(text: str, argument: str) -> sa.URL:
    """Returns the URL with the driver to use, and with an absolute path for SQLite."""
    hint = f"`{argument}` must be a URL such as postgresql://USER@HOST/DB, with any @ in its password as %40"
    try:
        url = sa.make_url(re.sub(r"^postgres://", "postgresql://", text))
    except (sa.exc.ArgumentError, ValueError):
        raise ListrecError(hint) from None  # The cause may quote the password.
    if url.get_backend_name() == "sqlite":
        return url.set(database=str(Path(url.database or "").expanduser().absolute()))
    if "@" in f"{url.host}{url.database}{url.query.keys()}":
        raise ListrecError(hint)
    return url


def select_driver(url: sa.URL) -> sa.URL:
    if url.get_backend_name() != POSTGRESQL:
        return url
    import_extra("psycopg", POSTGRESQL)
    return url.set(drivername=f"{POSTGRESQL}+psycopg")


def format_url(url: sa.URL) -> str:
    """Returns `url` without its secrets."""
    query = {key: value for key, value in url.query.items() if not _SECRET_KEY.search(key)}
    return sa.URL.create(
        url.drivername, url.username, None, url.host, url.port, url.database, query
    ).render_as_string()


def describe_error(error: Exception, url: sa.URL) -> str:
    """Returns the driver's first line. SQLAlchemy's own message quotes the users' values."""
    message = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
    secrets = [
        url.password,
        *(
            value
            for key, values in url.normalized_query.items()
            if _SECRET_KEY.search(key)
            for value in values
        ),
    ]
    for secret in filter(None, secrets):
        message = message.replace(str(secret), "***")
    return message
