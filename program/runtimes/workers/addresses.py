"""Reads the addresses that users write: `HOST:PORT`, `unix:PATH` and `SITE=ADDRESS`."""

import re
from collections.abc import Iterable

from program_logic import errors

UNIX = "unix:"


def host_and_port(address: str) -> tuple[str, int]:
    """Splits `HOST:PORT`, where an IPv6 host stands in brackets."""
    found = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):([0-9]{1,5})", address)
    if not found or int(found[3]) > 65535:
        raise errors.UserError(f"{address!r} is not HOST:PORT, such as 127.0.0.1:7443 or [::1]:7443.")
    return found[1] or found[2], int(found[3])


def parse_workers(entries: Iterable[str]) -> dict[str, str | None]:
    """Each site's address, from the entries of `--workers`. A site that dials in has None."""
    workers: dict[str, str | None] = {}
    for entry in entries:
        site, equals, address = (part.strip() for part in entry.partition("="))
        if not site or (not address and (equals or re.search(r":\d+$|/", site))):
            raise errors.UserError(f"`workers` takes SITE=HOST:PORT, SITE=unix:PATH or SITE, not {entry!r}.")
        if site in workers:
            raise errors.UserError(f"`workers` names the site {site!r} twice.")
        if address and not address.startswith(UNIX):
            host_and_port(address)
        workers[site] = address or None
    return workers
