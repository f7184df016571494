"""Finds the model gateways that only an agent's settings name.

A script may start any agent, so the settings of all five are read. They are searched as text,
which serves for JSON with comments, TOML, .env files and shell scripts alike.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fullsend_otel._apis.hosts import BASE_URL_VARIABLE
from fullsend_otel._sources.claude_settings import managed_files

_MAX_FILE_BYTES = 4 * 2**20
# The keys of Codex, pi and opencode. Elsewhere such a name may be any service's.
_OWN_KEYS = r"(openai_|chatgpt_)?base_url|baseUrl|baseURL"
_COMMENT = re.compile(r"^[ \t]*(#|//).*", re.MULTILINE)
_VARIABLE = re.compile(r"\{env:(\w+)\}|\$\{(\w+)\}|\$(\w+)")
_IN_A_PROJECT = (".claude/settings*.json", ".gemini/.env", ".env")
_OWN_KEYS_IN_A_PROJECT = (".codex/config.toml", "opencode.json*", ".opencode/opencode.json*")


def configured_urls(argv: Sequence[str], env: Mapping[str, str]) -> Iterator[str]:
    """Yield the base URLs that a command line, the files it names and agents' settings give."""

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
    for text in (*argv, *map(_read, set(with_variables))):
        yield from _values(BASE_URL_VARIABLE, text, env)
    for text in (*flags, env.get("OPENCODE_CONFIG_CONTENT", ""), *map(_read, set(with_own_keys))):
        yield from _values(_OWN_KEYS, text, env)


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
