"""A folder of certificates, and how each end of a connection learns who is at the other."""

import contextlib
import datetime
import hashlib
import logging
import socket
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import grpc
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from program_logic import errors

log = logging.getLogger("fedlight")

AUTHORITY, CERTIFICATE, KEY, REVOKED = "authority.pem", "certificate.pem", "key.pem", "revoked.pem"
COORDINATOR, SITE = "fedlight coordinator", "fedlight site"  # A certificate's common name is its holder's role.
_WHICH_FOLDER = (
    "Give a folder from `python -m program.certificates`: coordinator/ to the coordinator, sites/NAME/ to a worker."
)
_WARNING_DAYS = 30
_OPENSSL_EXPIRED = 10


class Untrusted(errors.UserError):
    """The other end's certificate will not do. The message says why, as a clause about "its certificate"."""


def host_name(site: str) -> str:
    """The name that a site's certificate vouches for.

    It follows from the site's name and not its address, so a site may move, but may not answer for another.
    """
    return f"{hashlib.sha256(site.encode()).hexdigest()[:32]}.fedlight.invalid"


def serial_name(serial_number: int) -> str:
    """A name that only the certificate with this serial number vouches for."""
    return f"{serial_number:x}.serial.fedlight.invalid"


@attrs.frozen
class Holder:
    """The party that a certificate names."""

    certificate: x509.Certificate

    @property
    def role(self) -> str:
        return self._attribute(NameOID.COMMON_NAME)

    @property
    def name(self) -> str:
        """A coordinator's name."""
        return self._attribute(NameOID.ORGANIZATIONAL_UNIT_NAME) or "coordinator"

    @property
    def fingerprint(self) -> str:
        return self.certificate.fingerprint(hashes.SHA256()).hex()[:32]

    @property
    def host_names(self) -> list[str]:
        found = (each.value for each in self.certificate.extensions)
        names = (each for each in found if isinstance(each, x509.SubjectAlternativeName))
        return [name for each in names for name in each.get_values_for_type(x509.DNSName)]

    @property
    def narrowest_name(self) -> str:
        """The name to ask gRPC for, so that it accepts this very certificate if that has a name of its own."""
        own = serial_name(self.certificate.serial_number)
        return own if own in self.host_names else self.host_names[0]

    def warn_of_expiry(self, whose: str) -> None:
        end = self.certificate.not_valid_after_utc
        if end - datetime.datetime.now(datetime.UTC) < datetime.timedelta(days=_WARNING_DAYS):
            log.warning("Warning: %s certificate expires on %s. Renew it with program.certificates.", whose, end.date())

    def _attribute(self, oid: x509.ObjectIdentifier) -> str:
        return "".join(str(each.value) for each in self.certificate.subject.get_attributes_for_oid(oid))


class Credentials:
    """One party's folder of certificates.

    Args:
      tls_dir: The folder.
      role: `COORDINATOR` or `SITE`.

    Raises:
      UserError: If a file is missing, damaged, out of date, revoked, locked by a passphrase or another role's.
    """

    def __init__(self, tls_dir: str | Path, role: str) -> None:
        self._folder, self._where = Path(tls_dir), f"`tls_dir={tls_dir}`"
        self.files = [self._folder / name for name in (AUTHORITY, CERTIFICATE, KEY)]
        for path in self.files:
            if not path.is_file():
                raise errors.UserError(f"{self._where} has no {path.name}. {_WHICH_FOLDER}")
        self._pems = [path.read_bytes() for path in self.files]
        self._client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._client.check_hostname = False  # `handshake` returns the holder, for its caller to judge.
        self._client.set_alpn_protocols(["h2"])
        try:
            self._authority, certificate = map(x509.load_pem_x509_certificate, self._pems[:2])
            certificate.verify_directly_issued_by(self._authority)
            self._key: Any = read_key(self.files[2])
            self._client.load_verify_locations(self.files[0])
            self._client.load_cert_chain(self.files[1], self.files[2])
        except (ValueError, ssl.SSLError, InvalidSignature):
            raise errors.UserError(f"the files in {self._where} are damaged, or do not belong together.") from None
        self.holder = Holder(certificate)
        if self.holder.role != role:
            raise errors.UserError(f"{self._where} is not for a {role.split()[1]}. {_WHICH_FOLDER}")
        self.check_own()

    def check_own(self) -> None:
        """Raises a `UserError` unless this party's own certificate is in force. Warns if it soon will not be."""
        try:
            self.check(self.holder)
        except Untrusted as error:
            raise errors.UserError(
                f"{self._where} is of no use: {error}. Renew it with program.certificates."
            ) from None
        self.holder.warn_of_expiry(f"the {self._where}")

    def check_both_directions(self, argument: str) -> None:
        """Raises a `UserError` if this certificate is good only for a coordinator that calls sites that listen."""
        uses = self.holder.certificate.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
        if not {ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH} <= set(uses):
            raise errors.UserError(
                f"the certificate in {self._where} is from fedlight 0.1.0, and is not valid for `{argument}`. Renew it"
                " with program.certificates: the other parties' certificates can stay."
            )

    def check(self, holder: Holder) -> None:
        """Raises `Untrusted` if a certificate of this authority is out of date or revoked. The list is read afresh."""
        certificate, now = holder.certificate, datetime.datetime.now(datetime.UTC)
        if now > certificate.not_valid_after_utc:
            raise Untrusted(f"its certificate expired on {certificate.not_valid_after_utc.date()}")
        if now < certificate.not_valid_before_utc:
            raise Untrusted(f"its certificate is not valid until {certificate.not_valid_before_utc.date()}")
        if certificate.serial_number in revoked_serial_numbers(self._folder / REVOKED, self._authority):
            raise Untrusted("its certificate was revoked")

    def sign(self, content: bytes) -> dict[str, str]:
        """Proof that this party wrote `content`, for `signer_of`."""
        signature = self._key.sign(content, ec.ECDSA(hashes.SHA256()))
        return {
            "certificate": self.holder.certificate.public_bytes(serialization.Encoding.DER).hex(),
            "signature": signature.hex(),
        }

    def signer_of(self, content: bytes, proof: Mapping[str, str]) -> Holder:
        """Who wrote `content`. Raises `Untrusted` unless `proof` shows that, with a certificate that is in force."""
        try:
            certificate: Any = x509.load_der_x509_certificate(bytes.fromhex(proof["certificate"]))
            certificate.verify_directly_issued_by(self._authority)
            certificate.public_key().verify(bytes.fromhex(proof["signature"]), content, ec.ECDSA(hashes.SHA256()))
        except (KeyError, ValueError, TypeError, InvalidSignature):
            raise Untrusted("it is not signed with a certificate of this authority") from None
        self.check(holder := Holder(certificate))
        return holder

    def for_calling(self) -> grpc.ChannelCredentials:
        authority, certificate, key = self._pems
        return grpc.ssl_channel_credentials(authority, key, certificate)

    def for_serving(self) -> grpc.ServerCredentials:
        authority, certificate, key = self._pems
        return grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)

    def handshake(self, connection: socket.socket) -> Holder:
        """Who serves at the other end of `connection`. gRPC would neither tell that nor say why a handshake failed.

        Raises:
          Untrusted: If the certificate is another authority's, out of date or revoked.
          OSError: If the connection fails.
        """
        try:
            with self._client.wrap_socket(connection) as secured:
                holder = Holder(x509.load_der_x509_certificate(secured.getpeercert(binary_form=True) or b""))
        except ssl.SSLCertVerificationError as error:
            if error.verify_code == _OPENSSL_EXPIRED:
                raise Untrusted("its certificate has expired") from None
            raise Untrusted(
                f"its certificate is not one that this authority issued for serving ({error.verify_message})"
            ) from None
        self.check(holder)
        return holder


def caller_of(call: grpc.ServicerContext) -> Holder:
    """Who made a call that came over mutual TLS."""
    (pem,) = call.auth_context()["x509_pem_cert"]
    return Holder(x509.load_pem_x509_certificate(pem))  # type: ignore[arg-type]


def read_key(path: Path) -> PrivateKeyTypes:
    """The private key in a PEM file. Raises `ValueError` if it is damaged, and `UserError` if it has a passphrase."""
    try:
        return serialization.load_pem_private_key(path.read_bytes(), password=None)
    except TypeError:
        raise errors.UserError(
            f"{path} is locked with a passphrase, which fedlight does not ask for. Write a copy without one"
            " (openssl pkey -in LOCKED -out key.pem) that only its owner can read."
        ) from None


def revoked_serial_numbers(path: Path, authority: x509.Certificate) -> set[int]:
    """What the revocation list at `path` holds, if there is one. Raises `UserError` unless `authority` signed it."""
    if not path.exists():
        return set()
    with contextlib.suppress(ValueError):
        revoked = x509.load_pem_x509_crl(path.read_bytes())
        if revoked.is_signature_valid(authority.public_key()):  # type: ignore[arg-type]
            return {entry.serial_number for entry in revoked}
    raise errors.UserError(f"{path} is damaged, or is another authority's. Copy it again from authority/{REVOKED}.")
