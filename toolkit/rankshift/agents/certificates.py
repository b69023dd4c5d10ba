"""Reads the trusted certificates once, before any fork.

An SDK reads them for each new client, although the endpoint has no TLS. That takes 30 ms, which is
more than all else that a short episode does.
"""

import os
import ssl
import sys

_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")


def read_ahead() -> None:
    """Make the TLS context that a fork's first client will ask for. A later one makes its own."""
    # Both SDKs stand on this library.
    library = sys.modules.get("httpcore2")
    make = getattr(library, "default_ssl_context", None)
    if make is None:
        return
    try:
        # A client may change its context, so none is handed out twice in a process.
        spare = {_what_is_trusted(): make()}
    except OSError:
        # The agent's own client will say what is wrong with the certificates.
        return

    def spare_or_new(**options: object) -> ssl.SSLContext:
        are_defaults = options in ({}, {"_trust_env": True})
        if are_defaults and _what_is_trusted() in spare:
            return spare.pop(_what_is_trusted())
        return make(**options)

    library.default_ssl_context = spare_or_new  # type: ignore[union-attr]


def _what_is_trusted() -> tuple[str | None, ...]:
    return tuple(os.environ.get(name) for name in _VARIABLES)
