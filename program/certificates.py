"""Makes, signs and revokes the certificates of a coordinator and its sites.

  python -m program.certificates --output_dir=certificates --sites=north,south

writes certificates/coordinator and certificates/sites/NAME, each a --tls_dir with its key. Keep certificates/authority
to yourself. Run it again to add a site: what is there is kept. So that a site's key never leaves the site:

  python -m program.certificates --output_dir=tls --request                                (at the site)
  python -m program.certificates --output_dir=certificates --sites=west --sign=request.pem

To shut one holder out:

  python -m program.certificates --output_dir=certificates --revoke=certificates/sites/west
"""

import contextlib
import datetime
import hashlib
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from program import cli, flags
from program.outputs import durable
from program.runtimes.workers import tls
from program_logic import errors

REQUEST = "request.pem"
_AUTHORITY_DAYS = 7300
_PEM = serialization.Encoding.PEM


@attrs.frozen
class Options:
    output_dir: str | None = flags.path("Where to write the certificates.")
    sites: str | None = flags.text(None, "The sites' names, as --workers will give them, with commas between.")
    coordinators: str | None = flags.text(None, "Names of further coordinators, for sites' policies to tell apart.")
    days: int = flags.integer(365, "How long the coordinator's and sites' certificates last.", most=3650)
    request: bool = flags.switch(False, f"At a site: write a key, and a {REQUEST} to send to the authority's holder.")
    sign: str | None = flags.path(f"A {REQUEST} from the one site that --sites names.")
    revoke: str | None = flags.path("The certificate to revoke, or its folder.")


class _Authority(NamedTuple):
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey


def make_certificates(
    output_dir: Path, sites: Sequence[str], days: int = 365, coordinators: Sequence[str] = ()
) -> list[Path]:
    """Writes whichever of the authority, the coordinators and `sites` are missing, and returns their folders."""
    _check_names([*sites, *coordinators])
    written = []
    if not (output_dir / "authority").exists():
        if output_dir.exists() and any(output_dir.iterdir()):
            raise errors.UserError(f"{output_dir} holds files but no authority/. Put that back, or name a new folder.")
        key = _new_key()
        own = _self_signed(key).public_bytes(_PEM)
        written.append(_write(output_dir / "authority", {tls.AUTHORITY: own, tls.CERTIFICATE: own, tls.KEY: _pem(key)}))
    holders = {
        output_dir / "coordinator": (tls.COORDINATOR, "coordinator"),
        **{output_dir / "coordinators" / name: (tls.COORDINATOR, name) for name in coordinators},
        **{output_dir / "sites" / name: (tls.SITE, name) for name in sites},
    }
    for folder, (role, name) in holders.items():
        if not folder.exists():
            key = _new_key()
            files = _issue(output_dir, role, name, key.public_key(), days)
            written.append(_write(folder, {**files, tls.KEY: _pem(key)}))
    return written


def make_request(tls_dir: Path) -> str:
    """Writes a request to be signed, and a key unless `tls_dir` has one. Returns the key's fingerprint."""
    if not (tls_dir / tls.KEY).exists():
        if tls_dir.exists() and any(tls_dir.iterdir()):
            raise errors.UserError(f"{tls_dir} holds files but no {tls.KEY}. Name a new folder.")
        _write(tls_dir, {tls.KEY: _pem(_new_key())})
    key = _read_key(tls_dir)
    request = x509.CertificateSigningRequestBuilder(_subject(tls.SITE)).sign(key, hashes.SHA256())
    durable.write_file(tls_dir / REQUEST, request.public_bytes(_PEM))
    return _fingerprint(key.public_key())


def sign_request(output_dir: Path, site: str, request_path: Path, days: int = 365) -> str:
    """Writes sites/`site`, without a key. Of the request only the public key is used. Returns its fingerprint."""
    try:
        request = x509.load_pem_x509_csr(request_path.read_bytes())
        key = request.public_key()
    except ValueError:
        raise errors.UserError(f"{request_path} is not a certificate request. `request` writes one.") from None
    if (
        not request.is_signature_valid
        or not isinstance(key, ec.EllipticCurvePublicKey)
        or key.curve.name != "secp256r1"
    ):
        raise errors.UserError(f"{request_path} is not a signed request for a P-256 key. `request` writes one.")
    _check_names([site])
    if (folder := output_dir / "sites" / site).exists():
        raise errors.UserError(f"{folder} is there already. To renew it, move it away first.")
    make_certificates(output_dir, [], days)
    _write(folder, _issue(output_dir, tls.SITE, site, key, days))
    return _fingerprint(key)


def revoke(output_dir: Path, path: Path) -> None:
    """Adds the certificate at `path`, or in that folder, to the revocation list in every folder of `output_dir`."""
    authority, now = _read_authority(output_dir), datetime.datetime.now(datetime.UTC)
    try:
        certificate = x509.load_pem_x509_certificate((path / tls.CERTIFICATE if path.is_dir() else path).read_bytes())
        certificate.verify_directly_issued_by(authority.certificate)
    except (ValueError, InvalidSignature):
        raise errors.UserError(f"{path} is not a certificate that {output_dir}/authority issued.") from None
    if certificate == authority.certificate:
        raise errors.UserError("the authority cannot revoke itself. Make a new folder of certificates.")
    numbers = tls.revoked_serial_numbers(output_dir / "authority" / tls.REVOKED, authority.certificate)
    builder = x509.CertificateRevocationListBuilder(
        authority.certificate.subject, now, authority.certificate.not_valid_after_utc
    )
    for number in sorted({*numbers, certificate.serial_number}):
        builder = builder.add_revoked_certificate(x509.RevokedCertificateBuilder(number, now).build())
    content = builder.sign(authority.key, hashes.SHA256()).public_bytes(_PEM)
    for held in sorted(output_dir.rglob(tls.CERTIFICATE)):
        durable.write_file(held.with_name(tls.REVOKED), content)


def _check_names(names: Sequence[str]) -> None:
    for name in names:
        if name in ("", ".", "..") or set(name) & set("/=") or not name.isprintable():
            raise errors.UserError(f"{name!r} cannot name a site or a coordinator: use printable text without / or =.")


def _issue(output_dir: Path, role: str, name: str, key: ec.EllipticCurvePublicKey, days: int) -> dict[str, bytes]:
    """A holder's files but for its key. Either role may call or serve, so each end checks the other's role."""
    authority, serial_number = _read_authority(output_dir), x509.random_serial_number()
    names = [tls.host_name(name)] * (role == tls.SITE) + [tls.serial_name(serial_number)]
    subject = _subject(role, name if role == tls.COORDINATOR else "")
    builder = _builder(subject, authority.certificate.subject, key, serial_number, days)
    for extension in (
        x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.key.public_key()),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]),
        x509.SubjectAlternativeName(list(map(x509.DNSName, names))),
    ):
        builder = builder.add_extension(extension, critical=False)
    revoked = output_dir / "authority" / tls.REVOKED
    return {
        tls.AUTHORITY: authority.certificate.public_bytes(_PEM),
        tls.CERTIFICATE: builder.sign(authority.key, hashes.SHA256()).public_bytes(_PEM),
        **({tls.REVOKED: revoked.read_bytes()} if revoked.exists() else {}),
    }


def _self_signed(key: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    name = _subject("fedlight authority")
    return _builder(name, name, key.public_key(), x509.random_serial_number(), _AUTHORITY_DAYS).sign(
        key, hashes.SHA256()
    )


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, serial_number: int, days: int
) -> x509.CertificateBuilder:
    now, is_authority = datetime.datetime.now(datetime.UTC), subject == issuer
    start, end = now - datetime.timedelta(days=1), now + datetime.timedelta(days=days)  # Hosts' clocks differ.
    usage = x509.KeyUsage(not is_authority, False, False, False, False, is_authority, is_authority, False, False)
    return (
        x509.CertificateBuilder(issuer, subject, key, serial_number, start, end)
        .add_extension(x509.BasicConstraints(is_authority, path_length=0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)  # Signatures for a holder; certificates and their revocation otherwise.
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _subject(role: str, name: str = "") -> x509.Name:
    parts = {NameOID.COMMON_NAME: role, NameOID.ORGANIZATIONAL_UNIT_NAME: name}
    return x509.Name([x509.NameAttribute(oid, text) for oid, text in parts.items() if text])


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    content = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(content).hexdigest()[:32]


def _write(folder: Path, files: Mapping[str, bytes]) -> Path:
    """Writes a folder that is whole or absent, and that only its owner can enter."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=folder.parent))
    for name, content in files.items():
        (draft / name).touch(mode=0o600 if name == tls.KEY else 0o644)
        (draft / name).write_bytes(content)
    return draft.rename(folder)


def _read_key(folder: Path) -> ec.EllipticCurvePrivateKey:
    with contextlib.suppress(ValueError):
        if isinstance(key := tls.read_key(folder / tls.KEY), ec.EllipticCurvePrivateKey):
            return key
    raise errors.UserError(f"{folder / tls.KEY} is damaged. Restore it, or name a new folder.")


def _read_authority(output_dir: Path) -> _Authority:
    folder = output_dir / "authority"
    try:
        return _Authority(x509.load_pem_x509_certificate((folder / tls.CERTIFICATE).read_bytes()), _read_key(folder))
    except ValueError:
        raise errors.UserError(f"the files in {folder} are damaged. Restore them, or name a new folder.") from None


def _run(options: Options) -> None:
    sites, coordinators = (
        [n.strip() for n in text.split(",")] if text else [] for text in (options.sites, options.coordinators)
    )
    if not options.output_dir or [options.request, bool(options.revoke), bool(sites or coordinators)].count(True) != 1:
        raise errors.UserError("give --output_dir=DIR and one of --sites=NAME,NAME,..., --request and --revoke=FOLDER.")
    if options.sign and (len(sites) != 1 or coordinators):
        raise errors.UserError("--sign needs --sites=NAME, with the one site that sent the request.")
    folder = Path(options.output_dir)
    if options.request:
        print(
            f"The key's fingerprint is {make_request(folder)}. Send {folder / REQUEST} to be signed, and keep the key."
        )
    elif options.revoke:
        revoke(folder, Path(options.revoke))
        print(f"Revoked. Every party must copy {folder}/authority/{tls.REVOKED} into its --tls_dir. None need restart.")
    elif options.sign:
        fingerprint = sign_request(folder, sites[0], Path(options.sign), options.days)
        print(
            f"Signed the key {fingerprint}. If the site confirms that, send it the files in {folder}/sites/{sites[0]}."
        )
    else:
        written = make_certificates(folder, sites, options.days, coordinators)
        print("\n".join(f"Wrote {folder}" for folder in written) or "Every certificate is there already.")


def main() -> None:
    cli.run(Options, _run, __doc__)


if __name__ == "__main__":
    main()
