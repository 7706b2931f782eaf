"""The self-signed TLS certificate of `farm up --listen`."""

from pathlib import Path
lazy import ssl
lazy from datetime import UTC, datetime
lazy from hashlib import sha256

lazy from cryptography import x509
lazy from cryptography.hazmat.primitives.asymmetric.ec import SECP256R1, generate_private_key
lazy from cryptography.hazmat.primitives.hashes import SHA256
lazy from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from farm.embedded.settings import get_host_home, write_private
from farm.errors import RefusedError


def ensure_certificate() -> Path:
    """Return the PEM file with the private key and the certificate. Create it if it is missing."""
    path = get_host_home() / "tls.pem"
    if not path.exists():
        write_private(path, _generate_pem())
    return path


def read_fingerprint() -> str:
    """Return the SHA-256 digest of the certificate, in hexadecimal."""
    path = get_host_home() / "tls.pem"
    try:
        pem = path.read_text()
        return sha256(ssl.PEM_cert_to_DER_cert(pem[pem.index("-----BEGIN CERTIFICATE-----") :])).hexdigest()
    except OSError, ValueError:
        raise RefusedError(
            f"{path} is missing or damaged. Run `farm down` and delete it. "
            "`farm up --listen` then creates a new certificate, with a new URL."
        ) from None


def _generate_pem() -> str:
    key = generate_private_key(SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "farm")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # Clients compare the fingerprint, so the certificate needs no hostname and no expiry.
        not_valid_before=datetime(2000, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 12, 31, tzinfo=UTC),
    ).sign(key, SHA256())
    key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return (key_pem + certificate.public_bytes(Encoding.PEM)).decode()
