"""Finds the certificates that the user trusts, and says which of them each variable is to name."""

from __future__ import annotations

import os
import re
import ssl
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import certifi

from fullsend_otel._core.errors import ProxyError
from fullsend_otel._sources.base import home

# Node adds its file to its own roots. Each of the other variables replaces a tool's roots.
_NODE = "NODE_EXTRA_CA_CERTS"
# Every program gets these, as a tool's own setting outranks them.
_FOR_ALL = ("SSL_CERT_FILE", _NODE)
# These outrank pip's `cert`, `Session.verify` and AWS's `ca_bundle`, and no known agent needs them.
_OUTRANKING = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")
CA_VARIABLES = (*_FOR_ALL, *_OUTRANKING)
# These get the run's CA only if the user has set them.
_OF_ONE_TOOL = (
    *("CODEX_CA_CERTIFICATE", "GIT_SSL_CAINFO", "PIP_CERT", "CARGO_HTTP_CAINFO", "DENO_CERT"),
    *("NPM_CONFIG_CAFILE", "npm_config_cafile", "HTTPLIB2_CA_CERTS", "NIX_SSL_CERT_FILE"),
    *("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE"),
)
_FOLDER_VARIABLES = ("SSL_CERT_DIR", "GIT_SSL_CAPATH")
# A Python that brings its own OpenSSL may not know where the system keeps its roots.
_SYSTEM_FILES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_SECURITY = "/usr/bin/security"
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_SETTING = re.compile(r'^\s*(?:cert|ca_bundle|sslCAInfo)\s*[=:]\s*"?([^"\n]+)', re.I | re.M)


class Trust:
    """The roots of a program with this environment. Making one may raise `ProxyError`."""

    def __init__(self, env: Mapping[str, str]) -> None:
        read = _reader()
        own: dict[str, list[str]] = {}
        for name in filter(env.get, (*CA_VARIABLES, *_OF_ONE_TOOL)):
            try:
                own[name] = read(env[name])
            except OSError as error:
                if name in _FOR_ALL:  # Any other is left as it is, for its tool to report.
                    raise ProxyError(f"{name}: cannot read {env[name]}: {error.strerror}") from None

        paths = ssl.get_default_verify_paths()
        system = _read_all([paths.openssl_cafile, paths.openssl_capath, *_SYSTEM_FILES], read)
        system += _read_all([certifi.where()], read)
        folders = [each for name in _FOLDER_VARIABLES for each in env.get(name, "").split(":")]
        added = [each for found in own.values() for each in found]
        added += _read_all([*folders, *_named_in_settings(env)], read) + _keychain_roots()
        known = set(system)
        # Every root that any of the user's tools has. One damaged root would spoil them all.
        self.roots = _joined([*system, *(it for it in added if it in known or _can_be_loaded(it))])

        # The certificates that each variable is to name, beside the run's CA. One that the user has
        # set keeps its own. One that we add may outrank any other, so it gets every root.
        self.bundles = {name: self.roots for name in CA_VARIABLES if not env.get(name)}
        self.bundles[_NODE] = ""
        self.bundles |= {name: _joined(found) for name, found in own.items()}
        # The variables that a known agent goes without.
        self.outranking = [name for name in _OUTRANKING if not env.get(name)]


def _joined(certificates: Iterable[str]) -> str:
    return "".join(f"{certificate}\n" for certificate in dict.fromkeys(certificates))


def _read(path: str) -> list[str]:
    """Return only the certificates in a file or a folder's files, which may hold a key too."""
    if not os.path.isdir(path):
        return _read_file(path)
    with os.scandir(path) as entries:
        files = [each.path for each in entries if not _is_alias(each) and each.is_file()]
    return _read_all(sorted(files), _read_file)


def _is_alias(entry: os.DirEntry[str]) -> bool:
    """Return whether an entry links to another in its folder, as OpenSSL's hashed names do."""
    return entry.is_symlink() and not os.path.dirname(os.readlink(entry))


def _read_file(path: str) -> list[str]:
    with open(path, "rb") as file:
        return _CERTIFICATE.findall(file.read().decode("latin-1"))


def _reader() -> Callable[[str], list[str]]:
    """Return a `_read` that reads each place once, as many variables tend to name the same one."""
    known: dict[str, list[str]] = {}

    def read(path: str) -> list[str]:
        place = os.path.realpath(path)
        if place not in known:
            known[place] = _read(path)
        return known[place]

    return read


def _read_all(paths: Iterable[str], read: Callable[[str], list[str]]) -> list[str]:
    """Return the certificates in those of these files and folders that can be read."""
    found = []
    for path in filter(None, paths):
        with suppress(OSError, ValueError):
            found += read(path)
    return found


def _can_be_loaded(certificate: str) -> bool:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificate)
    except (ssl.SSLError, TypeError):  # The second is for text that is not ASCII.
        return False
    return True


def _named_in_settings(env: Mapping[str, str]) -> Iterator[str]:
    """Yield the CA files in the user's settings of pip, AWS and git, which we may outrank."""
    user = home(env)
    config = Path(env.get("XDG_CONFIG_HOME") or user / ".config")
    files = (
        *(env.get("PIP_CONFIG_FILE"), "/etc/pip.conf", config / "pip/pip.conf"),
        *(user / ".pip/pip.conf", env.get("AWS_CONFIG_FILE") or user / ".aws/config"),
        *(env.get("GIT_CONFIG_GLOBAL") or user / ".gitconfig", config / "git/config"),
        "/etc/gitconfig",
    )
    for file in filter(None, files):
        with suppress(OSError):
            for value in _SETTING.findall(Path(file).read_text("utf-8", "replace")):
                path = value.strip()
                yield str(user / path[2:]) if path.startswith("~/") else path


def _keychain_roots() -> list[str]:
    """Return the certificates that macOS trusts in its keychains, where a company puts its root."""
    found: list[str] = []
    if sys.platform == "darwin":
        from concurrent.futures import ThreadPoolExecutor

        with suppress(OSError, subprocess.SubprocessError), ThreadPoolExecutor() as pool:
            listed = _CERTIFICATE.findall(_security("find-certificate", "-a", "-p").stdout)
            verdicts = pool.map(_macos_trusts, listed)
            found = [each for each, trusted in zip(listed, verdicts, strict=True) if trusted]
    return found


def _macos_trusts(certificate: str) -> bool:
    """Ask macOS, with no network, as a keychain also holds certificates that nobody trusts."""
    with tempfile.NamedTemporaryFile("w", suffix=".pem") as file:
        print(certificate, file=file, flush=True)
        return _security("verify-cert", "-L", "-l", "-c", file.name).returncode == 0


def _security(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = [_SECURITY, *arguments]
    return subprocess.run(command, input="", capture_output=True, encoding="latin-1", timeout=10)
