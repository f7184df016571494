"""A certificate authority for one run. Its key exists only in this process's memory."""

from __future__ import annotations

import ipaddress
import secrets
import ssl
import tempfile
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_LIFETIME = timedelta(days=30)
_EVERY_ADDRESS = [x509.IPAddress(ipaddress.ip_network(net)) for net in ("0.0.0.0/0", "::/0")]
_PEM = serialization.Encoding.PEM


class CertificateAuthority:
    """Signs the certificates that the proxy shows to clients, and is valid only for `domains`."""

    def __init__(self, domains: Iterable[str]) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(f"fullsend-otel run {secrets.token_hex(4)}")
        self._contexts: dict[str, ssl.SSLContext] = {}
        permitted = [_general_name(domain, as_network=True) for domain in domains]
        # Addresses are free of constraints unless some are listed.
        has_address = any(isinstance(name, x509.IPAddress) for name in permitted)
        signs_certificates = x509.KeyUsage(
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=True,
            crl_sign=False,
            encipher_only=False,
            decipher_only=False,
        )
        self.certificate = self._sign(
            self._name,
            self._key,
            x509.BasicConstraints(ca=True, path_length=0),
            signs_certificates,
            x509.NameConstraints(
                permitted_subtrees=permitted,
                excluded_subtrees=None if has_address else _EVERY_ADDRESS,
            ),
        ).decode()

    def server_context(self, host: str) -> ssl.SSLContext:
        """Return the TLS context with which the proxy answers as `host`, made on first use."""
        if host not in self._contexts:
            self._contexts[host] = self._new_context(host)
        return self._contexts[host]

    def _new_context(self, host: str) -> ssl.SSLContext:
        key = ec.generate_private_key(ec.SECP256R1())
        password = secrets.token_bytes(32).hex()
        certificate = self._sign(
            _name("fullsend-otel proxy"),
            key,
            x509.SubjectAlternativeName([_general_name(host)]),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        # `ssl` loads a key only from a file, so the host's is there for a moment, encrypted.
        encryption = serialization.BestAvailableEncryption(password.encode())
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/host.pem"
            with open(path, "wb") as file:
                file.write(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption))
                file.write(certificate)
            context.load_cert_chain(path, password=password)
        return context

    def _sign(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        """Return a PEM certificate for `key`. `extensions` are critical in the CA's own."""
        now = datetime.now(UTC)
        public = key.public_key()
        builder = x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=public,
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(hours=1),
            not_valid_after=now + _LIFETIME,
        ).add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
        for extension in extensions:
            builder = builder.add_extension(extension, critical=key is self._key)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _general_name(host: str, as_network: bool = False) -> x509.GeneralName:
    """Return a host as X.509 names it. A name constraint needs an IP address `as_network`."""
    try:
        return x509.IPAddress(
            ipaddress.ip_network(host) if as_network else ipaddress.ip_address(host)
        )
    except ValueError:
        return x509.DNSName(host)
