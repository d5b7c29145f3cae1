"""A run's certificate, and Dask's use of it."""

import re
import ssl
from datetime import datetime, timedelta, timezone
from typing import TYPE_CHECKING

from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder

if TYPE_CHECKING:
    from distributed import Security

# The scheme of Dask's addresses with ``encryption=False``.
CLEAR_PROTOCOL = "authtcp"
# TLS 1.3 would take AES-256, which is slower, and Python cannot choose among its ciphers.
_FAST_CIPHER = {
    "tls_min_version": ssl.TLSVersion.TLSv1_2,
    "tls_max_version": ssl.TLSVersion.TLSv1_2,
    "tls_ciphers": "ECDHE-ECDSA-AES128-GCM-SHA256",
}
_CIPHER_SETTING = re.compile(r"distributed\.comm\.tls\.(ciphers|m(in|ax)[-_]version)")


def new_certificate(run_id: str) -> str:
    """A key and its self-signed certificate. Every process of the run shows it, and trusts no other."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"oarnight-{run_id}")])
    now = datetime.now(timezone.utc)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        # Nodes' clocks may lag, and a run may be resumed years later.
        .not_valid_before(now - timedelta(days=2))
        .not_valid_after(now + timedelta(days=36500))
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (secret + certificate.public_bytes(pem)).decode()


def dask_security(folder: RunFolder) -> "Security":
    from distributed import Security

    from dask_oarnight.transport import clear_comm
    from dask_oarnight.transport.openssl import isolate_socket_errors

    isolate_socket_errors()
    clear_comm.register()
    setting, pem = folder.request.security, str(folder.certificate)
    if isinstance(setting, dict):
        return Security(require_encryption=True, **setting)
    if not setting:
        return Security(require_encryption=False)
    roles = {
        f"tls_{role}_{part}": pem for role in ("client", "scheduler", "worker") for part in ("cert", "key")
    }
    is_chosen = any(map(_CIPHER_SETTING.fullmatch, files.read_json(folder.dask_settings) or ()))
    return Security(require_encryption=True, tls_ca_file=pem, **roles, **({} if is_chosen else _FAST_CIPHER))
