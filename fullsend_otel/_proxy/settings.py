"""Which hosts the proxy decrypts, and through whose network settings it reaches them."""

from __future__ import annotations

import base64
import ipaddress
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from fullsend_otel._apis.registry import (
    BASE_URL_VARIABLE,
    FAMILIES,
    PROVIDERS,
    hosts_with_a_key,
    is_provider_host,
)
from fullsend_otel._core.errors import ConfigError, ProxyError
from fullsend_otel._proxy.trust import CA_VARIABLES, Trust
from fullsend_otel._sources import RUNTIMES
from fullsend_otel._sources.claude_launch import ClaudeSettings, managed_files
from fullsend_otel._sources.launchers import (
    clears_environment,
    launch_environment,
    launch_variables,
    launched,
)

# --------------------------------------------------------------------------------------------------
# The user's own proxy and certificate settings, which carry over to the run's proxy.

# The user name in the URL of a run's proxy.
RUN_USER = "fullsend"
NETWORK_VARIABLE = re.compile(
    "|".join(["(?i:(https?|all|no)_proxy)", *CA_VARIABLES, "CLAUDE_CODE_CLIENT_CERT"])
)
# Spares most host names the slow attempt to read them as an address.
_IP_ADDRESS = re.compile(r"[\d.]+|.*:.*")


class Address(NamedTuple):
    """A host's name or IP address, and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Whether the host is `localhost` or a loopback address."""
        return self.host in ("localhost", "::1") or covers("127.0.0.0/8", self)


class UserProxy(NamedTuple):
    """An HTTP proxy that the environment names, with the headers that log in to it."""

    address: Address
    headers: list[tuple[str, str]]
    # Whether it is the proxy of a fullsend-otel run.
    is_ours: bool


class Network:
    """How a program with this environment reaches a host. Making one may raise `ProxyError`."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.no_proxy = re.findall(r"[^,\s]+", env.get("no_proxy") or env.get("NO_PROXY") or "")
        self.proxies = {scheme: user_proxy(scheme, env) for scheme in ("http", "https")}
        self.trust = Trust(env)
        # For a gateway that wants one: Claude Code's certificate, its key and that key's password.
        self.client_certificate = env.get("CLAUDE_CODE_CLIENT_CERT")
        self.client_key = env.get("CLAUDE_CODE_CLIENT_KEY") or None
        self.client_key_password = env.get("CLAUDE_CODE_CLIENT_KEY_PASSPHRASE", "")

    def user_proxy(self, scheme: str, address: Address) -> UserProxy | None:
        """Return the user's proxy for this scheme and address, or None to connect directly."""
        proxy = self.proxies[scheme]
        if not proxy or any(covers(entry, address) for entry in self.no_proxy):
            return None
        # Only a proxy on this machine, such as an outer run's, can reach its loopback.
        return None if address.is_loopback and not proxy.address.is_loopback else proxy


def covers(entry: str, address: Address) -> bool:
    """Return whether a NO_PROXY entry applies to an address, as any usual client reads it.

    The entry may be a domain, a pattern with `*`, an IP address or a network, and may have a port.
    """
    name, port = split_entry(entry)
    if port and address.port and port != address.port:
        return False
    if _IP_ADDRESS.fullmatch(address.host):
        with suppress(ValueError):
            return ipaddress.ip_address(address.host) in ipaddress.ip_network(name, strict=False)
    if "*" in name:
        return fnmatchcase(address.host, name) or fnmatchcase(address.host, f"*.{name}")
    return f".{address.host}".endswith(f".{name}")


def split_entry(entry: str) -> tuple[str, int]:
    """Return a NO_PROXY entry's name, less any mark for its subdomains, and its port or 0."""
    name = entry.lower()
    port = 0
    if match := re.fullmatch(r"(\[.*\]|[^:]*):(\d{1,5})", name):
        name, port = match[1], int(match[2])
    return name.removeprefix("*.").strip(".[]"), port


def address_of(url: SplitResult) -> Address:
    """Return a URL's host and port. The default port is 80 for http, and else 443."""
    return Address(url.hostname or "", url.port or (80 if url.scheme == "http" else 443))


def parse_url(
    origin: str, text: object, scheme: str, error: type[ConfigError] = ProxyError
) -> SplitResult:
    """Read a URL or a host. The error leaves the value out, as a URL can hold a password."""
    try:
        if isinstance(text, str):
            url = urlsplit(text.strip() if "://" in text else f"{scheme}//{text.strip()}")
            if re.fullmatch(r"[\w:-]+(\.[\w-]+)*", url.hostname or "", re.ASCII) and url.port != 0:
                return url
    except ValueError:
        pass
    raise error(f"{origin} must be a host name with an optional port, or a URL")


def user_proxy(scheme: str, env: Mapping[str, str]) -> UserProxy | None:
    """Return the proxy that `env` names for a scheme, if any. Raises `ProxyError` for a bad one."""
    names = (f"{scheme}_proxy", f"{scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
    name = next((each for each in names if env.get(each)), "")
    if not name:
        return None
    url = parse_url(name, env[name], "http:")
    if url.scheme != "http":
        raise ProxyError(f"{name} must be an http:// proxy for our own to go through it")
    login = base64.b64encode(
        f"{unquote(url.username or '')}:{unquote(url.password or '')}".encode()
    )
    headers = [("Proxy-Authorization", f"Basic {login.decode()}")] if url.username else []
    return UserProxy(address_of(url), headers, is_ours=url.username == RUN_USER)


# --------------------------------------------------------------------------------------------------
# Finds the model gateways that only an agent's settings name.
#
# A script may start any agent, so the settings of all five are read. They are searched as text,
# which serves for JSON with comments, TOML, .env files and shell scripts alike.

_MAX_FILE_BYTES = 4 * 2**20
# The keys of Codex, pi and opencode. Elsewhere such a name may be any service's.
_OWN_KEYS = r"(openai_|chatgpt_)?base_url|baseUrl|baseURL"
_COMMENT = re.compile(r"^[ \t]*(#|//).*", re.MULTILINE)
_VARIABLE = re.compile(r"\{env:(\w+)\}|\$\{(\w+)\}|\$(\w+)")
_IN_A_PROJECT = (".claude/settings*.json", ".gemini/.env", ".env")
_OWN_KEYS_IN_A_PROJECT = (".codex/config.toml", "opencode.json*", ".opencode/opencode.json*")


def configured_urls(
    argv: Sequence[str], env: Mapping[str, str]
) -> Iterator[tuple[str, Path | None]]:
    """Yield the base URLs in a command line, and then those in files, each with its file."""

    def folder(variable: str, default: Path) -> Path:
        return Path(env.get(variable) or default)

    home = folder("HOME", Path("/"))
    project = _project_folders()
    opencode = folder("XDG_CONFIG_HOME", home / ".config") / "opencode"
    # An argument may be a script, or the file of a flag such as --settings.
    named = [Path(word.rpartition("=")[2]) for each in argv for word in {each, *each.split()[:50]}]
    with_variables = [
        *_files([folder("CLAUDE_CONFIG_DIR", home / ".claude")], "settings*.json"),
        *managed_files(),
        *_files([*project, home, folder("GEMINI_CLI_HOME", home)], *_IN_A_PROJECT),
        *named,
    ]
    with_own_keys = [
        *_files([folder("CODEX_HOME", home / ".codex"), Path("/etc/codex")], "*config.toml"),
        *_files([folder("PI_CODING_AGENT_DIR", home / ".pi/agent")], "models.json"),
        *_files(
            [opencode, folder("OPENCODE_CONFIG_DIR", opencode)], "opencode.json*", "config.json"
        ),
        *_files(project, *_OWN_KEYS_IN_A_PROJECT),
        Path(env.get("OPENCODE_CONFIG", "")),
    ]
    # Codex takes any key as `-c KEY=VALUE`.
    flags = re.findall(r"(?:-c|--config)[ =]?\W?([\w.-]+=\S+)", " ".join(argv))
    given = [*flags, env.get("OPENCODE_CONFIG_CONTENT", "")]
    for keys, texts in ((BASE_URL_VARIABLE, argv), (_OWN_KEYS, given)):
        for text in texts:
            yield from ((url, None) for url in _values(keys, text, env))
    for keys, paths in ((BASE_URL_VARIABLE, with_variables), (_OWN_KEYS, with_own_keys)):
        for path in dict.fromkeys(paths):
            yield from ((url, path) for url in _values(keys, _read(path), env))


def _project_folders() -> list[Path]:
    """Return the current directory and those above it, or none if it cannot be found."""
    with suppress(OSError):
        return [Path.cwd(), *Path.cwd().parents]
    return []


def _files(folders: Iterable[Path], *patterns: str) -> list[Path]:
    found: list[Path] = []
    for folder in folders:
        with suppress(OSError):
            found += [path for pattern in patterns for path in folder.glob(pattern)]
    return found


def _read(path: Path) -> str:
    """Return a file's text without its comment lines, or nothing if it is unreadable or huge."""
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES:
            return _COMMENT.sub("", path.read_text("utf-8-sig"))
    return ""


def _values(keys: str, text: str, env: Mapping[str, str]) -> Iterator[str]:
    """Yield each URL that `text` gives to a key matching `keys`, with variables expanded."""
    if not re.search("(?i)base|endpoint", text):  # This spares compiling the pattern.
        return
    pattern = rf"""(?<![\w-])(?:{keys})\\?["']?\s*[:=]\s*\\?["']?(?P<url>[^\s"',;]+)"""
    for match in re.finditer(pattern, text):
        url = _VARIABLE.sub(lambda name: env.get(name[name.lastindex or 0], ""), match["url"])
        url = url.replace("\\", "")
        if "://" in url:
            yield url


# --------------------------------------------------------------------------------------------------
# Which hosts the proxy decrypts, and through whose network settings it reaches them.

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class ProxySettings:
    """The hosts and the network of one run. Making it checks all that can be wrong with them."""

    def __init__(
        self,
        hosts: Iterable[str],
        env: Mapping[str, str],
        argv: Sequence[str] = (),
        retry_argv: Sequence[str] = (),
    ) -> None:
        program, arguments = launched(argv)
        _require_our_variables(argv)
        env = launch_environment(argv, env)
        claude_env: Mapping[str, str] = {}
        if program == "claude":
            settings = ClaudeSettings(arguments, env)
            _require_our_proxy(settings)
            env = settings.whole_env
        elif program not in RUNTIMES:
            claude_env = ClaudeSettings((), env).env

        # The model hosts that the run has an address or a key for. A port of 0 stands for any.
        self.own_hosts = {Address(host, 443) for host in hosts_with_a_key(env)}
        for given in hosts:
            url = parse_url(
                "--proxy-host (proxy_hosts= in Python)", given, scheme="", error=ConfigError
            )
            if url.scheme:
                self.own_hosts.add(address_of(url))
            else:
                self.own_hosts.add(Address(url.hostname or "", url.port or 0))
        for name, value in env.items():
            if value and re.fullmatch(BASE_URL_VARIABLE, name):
                self.own_hosts.add(address_of(parse_url(name, value, "https:")))
        # The hosts that only a file makes model hosts, each with that file.
        self.files: dict[Address, Path] = {}
        for found, file in configured_urls([*argv, *retry_argv], env):
            with suppress(ProxyError):  # The agent may never use it.
                address = address_of(parse_url("", found, "https:"))
                is_known = {address, Address(address.host, 0)} & self.own_hosts
                if file and not (is_known or is_provider_host(address.host)):
                    self.files[address] = file
                self.own_hosts.add(address)
        self._named = self.own_hosts | {Address(host, 443) for host in PROVIDERS}

        self._env = env
        self.network = Network(env)
        # The network of a Claude Code that the program may start, if its settings change it.
        self.claude_network: Network | None = None
        if any(map(NETWORK_VARIABLE.fullmatch, claude_env)):
            with suppress(ProxyError):
                self.claude_network = Network({**env, **claude_env})

    @property
    def domains(self) -> list[str]:
        """The domains and addresses that this run's CA may sign certificates for."""
        return sorted({*FAMILIES, *(address.host for address in self._named)})

    def is_model_host(self, address: Address) -> bool:
        """Return whether an address is a provider's, or one that the run names as a model host."""
        if address in self._named or Address(address.host, 0) in self._named:
            return True
        return address.port == 443 and is_provider_host(address.host)

    def tool_variables(self, bundle: Path) -> dict[str, str]:
        """Return the variables that make git and Go, which may ignore the others, use `bundle`."""
        # A gateway's host may serve git too. GIT_SSL_CAINFO would outrank git's settings for every
        # host, and GIT_CONFIG_COUNT breaks git where variables with KEY in their name are removed.
        gateways = sorted(each for each in self.own_hosts if not is_provider_host(each.host))
        urls = (f"https://{Address(each.host, each.port or 443)}/" for each in gateways)
        path = str(bundle).replace("'", r"'\''")
        variables = {}
        if settings := [f"'http.{url}.sslCAInfo={path}'" for url in urls]:
            theirs = self._env.get("GIT_CONFIG_PARAMETERS", "")
            variables["GIT_CONFIG_PARAMETERS"] = " ".join([theirs, *settings]).strip()
        if sys.platform == "darwin":  # The last value counts, so the user's own does.
            theirs = self._env.get("GODEBUG", "")
            variables["GODEBUG"] = f"x509sslcertoverrideplatform=1,{theirs}".rstrip(",")
        return variables

    def no_proxy(self) -> str:
        """Return the children's NO_PROXY: the user's list and loopback.

        Any entry that would hide a model host from us is left out. The proxy applies those entries
        itself.
        """
        entries = dict.fromkeys([*self.network.no_proxy, *_LOOPBACK])
        return ",".join(entry for entry in entries if not self._hides_a_model_host(entry))

    def _hides_a_model_host(self, entry: str) -> bool:
        """Return whether a NO_PROXY entry could send a client straight to a model host."""
        name, port = split_entry(entry)
        hosts = [*self._named, *(Address(f"any.{domain}", 443) for domain in FAMILIES)]
        if any(covers(entry, address) for address in hosts):
            return True
        if any(name.endswith(f".{domain}") for domain in FAMILIES):
            return True  # such as one region of a cloud
        # Some clients take each name of loopback for the others.
        on_loopback = any(each.is_loopback and port in (0, each.port) for each in self._named)
        return on_loopback and name in _LOOPBACK


def _require_our_variables(argv: Sequence[str]) -> None:
    """Raise `ProxyError` if a launcher in the command line would undo the proxy's variables."""
    for name in launch_variables(argv):
        if NETWORK_VARIABLE.fullmatch(name) and name.lower() != "no_proxy":
            raise ProxyError(f"the command changes {name}; do that before fullsend-otel instead")
    if launched(argv)[0] in RUNTIMES and clears_environment(argv):
        raise ProxyError("the command clears its environment; do that before fullsend-otel instead")


def _require_our_proxy(settings: ClaudeSettings) -> None:
    """Raise `ProxyError` if settings that we cannot override give Claude Code another proxy."""
    # It prefers the lower-case variables, so only those can outrank ours.
    for name in ("https_proxy", "http_proxy"):
        if settings.fixed_env.get(name):
            raise ProxyError(
                f"Claude Code's settings set {name}, which outranks ours; "
                f"set {name.upper()} there instead"
            )
