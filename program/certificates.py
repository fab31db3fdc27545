"""Makes the certificates for a coordinator and its sites.

  python -m program.certificates --output_dir=certificates --sites=north,south

Give certificates/coordinator to the coordinator and certificates/sites/NAME to that site alone, each as --tls_dir.
Keep certificates/authority to yourself. Run it again to add a site: what is there is kept.
"""

import datetime
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import attrs
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from program import cli, flags
from program.runtimes.workers import tls
from program_logic import errors

_AUTHORITY_DAYS = 7300


@attrs.frozen
class Options:
    output_dir: str | None = flags.path("Where to write the certificates.")
    sites: str | None = flags.text(None, "The sites' names, as --workers will give them, with commas between.")
    days: int = flags.integer(365, "How long the coordinator's and sites' certificates last.", most=3650)


class _Identity(NamedTuple):
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey


def make_certificates(output_dir: Path, sites: Sequence[str], days: int = 365) -> list[Path]:
    """Writes whichever of the authority, the coordinator and `sites` are missing, and returns their folders.

    A site's certificate is good for serving under that site's name, and the coordinator's for calling. Neither can
    do the other's job.
    """
    for site in sites:
        if site in ("", ".", "..") or set(site) & set("/=") or not site.isprintable():
            raise errors.UserError(f"{site!r} cannot name a site: use printable text without '/' or '='.")
    authority_dir, written = output_dir / "authority", []
    if not authority_dir.exists():
        if output_dir.exists() and any(output_dir.iterdir()):
            raise errors.UserError(f"{output_dir} holds files but no authority/. Put that back, or name a new folder.")
        authority = _issue("fedlight authority", _AUTHORITY_DAYS, [], issuer=None)
        written.append(_write(authority_dir, authority, authority))
    authority = _read(authority_dir)

    uses: dict[Path, list[x509.ExtensionType]] = {
        output_dir / "coordinator": [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])]
    }
    for site in sites:
        uses[output_dir / "sites" / site] = [
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            x509.SubjectAlternativeName([x509.DNSName(tls.host_name(site))]),
        ]
    for folder, extensions in uses.items():
        if not folder.exists():
            name = "fedlight site" if folder.parent != output_dir else "fedlight coordinator"
            written.append(_write(folder, _issue(name, days, extensions, authority), authority))
    return written


def _issue(name: str, days: int, extensions: Sequence[x509.ExtensionType], issuer: _Identity | None) -> _Identity:
    """A new key and its certificate. Without an issuer it is an authority, which signs its own."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(
        issuer_name=issuer.certificate.subject if issuer else subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),  # Hosts' clocks differ.
        not_valid_after=now + datetime.timedelta(days=days),
    ).add_extension(x509.BasicConstraints(ca=not issuer, path_length=None if issuer else 0), critical=True)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    return _Identity(builder.sign(issuer.key if issuer else key, hashes.SHA256()), key)


def _write(folder: Path, holder: _Identity, authority: _Identity) -> Path:
    """Writes a folder that is whole or absent, and that only its owner can enter."""
    pem = serialization.Encoding.PEM
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=folder.parent))
    (draft / tls.AUTHORITY).write_bytes(authority.certificate.public_bytes(pem))
    (draft / tls.CERTIFICATE).write_bytes(holder.certificate.public_bytes(pem))
    (draft / tls.KEY).touch(mode=0o600)
    (draft / tls.KEY).write_bytes(
        holder.key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return draft.rename(folder)


def _read(folder: Path) -> _Identity:
    try:
        certificate = x509.load_pem_x509_certificate((folder / tls.CERTIFICATE).read_bytes())
        key = serialization.load_pem_private_key((folder / tls.KEY).read_bytes(), password=None)
    except ValueError:
        raise errors.UserError(f"the files in {folder} are damaged. Restore them, or name a new folder.") from None
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return _Identity(certificate, key)


def _make(options: Options) -> None:
    if not options.output_dir or not options.sites:
        raise errors.UserError("give --output_dir=DIR and --sites=NAME,NAME,...")
    sites = [site.strip() for site in options.sites.split(",")]
    written = make_certificates(Path(options.output_dir), sites, options.days)
    print("\n".join(f"Wrote {folder}" for folder in written) or "Every certificate is there already.")


def main() -> None:
    cli.run(Options, _make, __doc__)


if __name__ == "__main__":
    main()
