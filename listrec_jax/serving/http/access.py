"""Decides which requests the server accepts: the `Host` check and the bearer token."""

import dataclasses
import ipaddress
import secrets
from typing import Self

from listrec_jax.errors import ListrecError

TOKEN_VARIABLE = "LISTREC_TOKEN"
_READ_METHODS = frozenset({"GET", "HEAD", "POST"})  # No POST endpoint changes anything.
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "[::1]")


@dataclasses.dataclass(frozen=True)
class AccessPolicy:
    allowed_hosts: tuple[str, ...] | None  # None for an address that other machines can reach.
    token: str | None = dataclasses.field(repr=False)

    @classmethod
    def from_address(cls, address: str, token: str | None) -> Self:
        """Returns the policy of a server bound to the IP `address`. A blank `token` counts as none."""
        token = (token or "").strip() or None
        if token and not (token.isascii() and token.isprintable()):
            raise ListrecError(
                f"{TOKEN_VARIABLE} must be printable ASCII, so that it can be sent in a header"
            )
        parsed = ipaddress.ip_address(address)
        if parsed.is_loopback:
            return cls((*_LOCAL_HOSTS, format_host(address)), token)
        if token is None:
            raise ListrecError(
                f"serving on {address} exposes recommendations to other machines, so it needs a bearer "
                f"token: set the environment variable {TOKEN_VARIABLE}"
            )
        return cls(None, token)

    def needs_token(self, method: str) -> bool:
        return self.allowed_hosts is None or method not in _READ_METHODS

    def accepts_authorization(self, header: bytes) -> bool:
        """Returns whether the value of an `Authorization` header has the token. It takes constant time."""
        scheme, _, credentials = header.partition(b" ")
        if self.token is None or scheme.lower() != b"bearer":
            return False
        return secrets.compare_digest(credentials.strip(), self.token.encode())


def format_host(address: str) -> str:
    """Returns an IP address as it appears in a URL."""
    return f"[{address}]" if ":" in address else address
