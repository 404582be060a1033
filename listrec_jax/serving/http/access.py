"""Decides which requests the server accepts: the `Host` check and the bearer token."""

import dataclasses
import enum
import ipaddress
import secrets
from typing import Self

from listrec_jax.errors import ListrecError

TOKEN_VARIABLE, READ_TOKEN_VARIABLE = "LISTREC_TOKEN", "LISTREC_READ_TOKEN"
EVENTS_PATH, HEALTH_PATH = "/v1/events", "/healthz"
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "[::1]")


class Access(enum.IntEnum):
    NONE, READ, WRITE = range(3)


def get_required_access(method: str, path: str) -> Access:
    if method in ("GET", "HEAD"):
        return Access.NONE if path == HEALTH_PATH else Access.READ
    # A prefix, because the router also accepts the path with a final line break.
    return Access.READ if method == "POST" and not path.startswith(EVENTS_PATH) else Access.WRITE


@dataclasses.dataclass(frozen=True)
class AccessPolicy:
    allowed_hosts: tuple[str, ...] | None  # None for an address that other machines can reach.
    token: str | None = dataclasses.field(repr=False)
    read_token: str | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def from_address(cls, address: str, token: str | None, read_token: str | None = None) -> Self:
        """Returns the policy of a server bound to the IP `address`. A blank token counts as none."""
        token, read_token = _parse_token(TOKEN_VARIABLE, token), _parse_token(READ_TOKEN_VARIABLE, read_token)
        if token and token == read_token:
            raise ListrecError(f"{READ_TOKEN_VARIABLE} must differ from {TOKEN_VARIABLE}, which allows edits")
        if ipaddress.ip_address(address).is_loopback:
            return cls((*_LOCAL_HOSTS, format_host(address)), token, read_token)
        if not (token or read_token):
            raise ListrecError(
                f"serving on {address} exposes recommendations to other machines, so it needs a bearer "
                f"token: set the environment variable {TOKEN_VARIABLE} or {READ_TOKEN_VARIABLE}"
            )
        return cls(None, token, read_token)

    def get_access(self, header: bytes) -> Access:
        """Returns what an `Authorization` header allows. Tokens are compared in constant time."""
        scheme, _, credentials = header.partition(b" ")
        for access, token in ((Access.WRITE, self.token), (Access.READ, self.read_token)):
            if (
                token
                and scheme.lower() == b"bearer"
                and secrets.compare_digest(credentials.strip(), token.encode())
            ):
                return access
        return Access.READ if self.allowed_hosts and not self.read_token else Access.NONE


def _parse_token(variable: str, text: str | None) -> str | None:
    token = (text or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ListrecError(f"{variable} must be printable ASCII, so that it can be sent in a header")
    return token or None


def format_host(address: str) -> str:
    """Returns an IP address as it appears in a URL."""
    return f"[{address}]" if ":" in address else address
