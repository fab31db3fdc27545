"""The layout of a certificate folder, and how each end of a connection uses one."""

import hashlib
import ssl
from pathlib import Path

from program_logic import errors

AUTHORITY, CERTIFICATE, KEY = "authority.pem", "certificate.pem", "key.pem"


def host_name(site: str) -> str:
    """The name that a site's certificate vouches for.

    It follows from the site's name and not its address, so a site may move, but may not answer for another.
    """
    return f"{hashlib.sha256(site.encode()).hexdigest()[:32]}.fedlight.invalid"


def files_in(tls_dir: str) -> tuple[Path, Path, Path]:
    """The paths of the authority's certificate, the holder's certificate and the holder's key."""
    authority, certificate, key = (Path(tls_dir, name) for name in (AUTHORITY, CERTIFICATE, KEY))
    for path in (authority, certificate, key):
        if not path.is_file():
            raise errors.UserError(
                f"`tls_dir={tls_dir}` has no {path.name}. Give one of the folders that `python -m program.certificates`"
                " wrote: coordinator/ to the coordinator, sites/NAME/ to a worker."
            )
    return authority, certificate, key


def server_context(tls_dir: str) -> ssl.SSLContext:
    """A site's end. It admits only a certificate that the authority issued for client use: the coordinator's."""
    context = _load(ssl.PROTOCOL_TLS_SERVER, tls_dir)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.num_tickets = 0  # Every connection shows its certificate afresh.
    context.set_alpn_protocols(["h2"])  # gRPC insists on it.
    return context


def coordinator_credentials(tls_dir: str) -> dict[str, bytes]:
    """The coordinator's end, as the arguments of `grpc.ssl_channel_credentials`."""
    _load(ssl.PROTOCOL_TLS_CLIENT, tls_dir)  # gRPC would report a damaged file as a site that is down.
    names = ("root_certificates", "certificate_chain", "private_key")
    return {name: path.read_bytes() for name, path in zip(names, files_in(tls_dir), strict=True)}


def _load(protocol: int, tls_dir: str) -> ssl.SSLContext:
    authority, certificate, key = files_in(tls_dir)
    context = ssl.SSLContext(protocol)
    try:
        context.load_verify_locations(authority)
        context.load_cert_chain(certificate, key)
    except ssl.SSLError:
        raise errors.UserError(f"the files in `tls_dir={tls_dir}` are damaged, or do not belong together.") from None
    return context
