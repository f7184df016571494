"""Reads a run's limits from a fullsend harness, its local and remote bases, and fullsend's own
configuration.
"""

from __future__ import annotations

import difflib
import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import unquote, urlsplit

from fullsend_otel._config import document
from fullsend_otel._config.document import Field
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._log import log
from fullsend_otel._waiting import BackgroundCall

# --------------------------------------------------------------------------------------------------
# Reads fullsend's own configuration: `config.yaml`, which overrides `config.base.yaml`.

CONFIG_FILES = ("config.base.yaml", "config.yaml")


def harness_source(root: Path, agent: str) -> str:
    """Return the path or URL that is given for an agent's harness, or "" for a stock agent."""
    source = ""
    for entry in (entry for layer in _layers(root) for entry in layer["agents"].items()):
        try:
            name, location = "", entry.text()
        except ConfigError:
            name, location = entry["name"].text(), entry["source"].text()
        if (name or PurePath(location.partition("#")[0]).stem).lower() == agent.lower():
            source = location or source  # An entry with no source only changes settings.
    return source


def allowed_prefixes(root: Path) -> list[str]:
    """Return the URL prefixes from which a remote base may be fetched.

    The layers' lists are joined, but an empty list cancels those of the layers below it.
    """
    prefixes: list[str] = []
    for layer in _layers(root):
        if listed := layer["allowed_remote_resources"]:
            own = [entry.text() for entry in listed.items()]
            prefixes = prefixes + own if own else []
    return prefixes


def _layers(root: Path) -> list[document.Field]:
    return [document.load(root / name) for name in CONFIG_FILES if (root / name).exists()]


# --------------------------------------------------------------------------------------------------
# Reads a harness's `base` that is a URL: from upstream's cache, or else fetched if allowed.

FETCH_SECONDS = 15


def read_remote_base(reference: str, root: Path) -> document.Field:
    """Return the document at an https URL, checked against the `#sha256=` pin that ends the URL.

    `root` is the fullsend directory, which has the cache and the list of allowed prefixes.
    """
    url, _, pin = reference.partition("#")
    try:
        parts = urlsplit(url)
    except ValueError:
        raise ConfigError("it is not a valid URL") from None
    shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    if parts.scheme != "https":
        raise ConfigError(f"{shown} is not an https URL")
    if not re.fullmatch("sha256=[0-9a-fA-F]{64}", pin):
        raise ConfigError(f"{shown} must be pinned by #sha256= and 64 hex digits")
    digest = pin.removeprefix("sha256=").lower()

    cached = root / ".fullsend-cache/resources/sha256" / digest / "content"
    if cached.is_file():
        origin, content = str(cached), document.read_bytes(cached)
    elif _allowed(url, root):
        origin, content = shown, _fetch(url, shown)
    else:
        raise ConfigError(
            f"{shown} is not in {root / '.fullsend-cache'}, and no prefix under "
            f"allowed_remote_resources in {root / 'config.yaml'} permits fetching it"
        )
    if len(content) <= document.MAX_BYTES and hashlib.sha256(content).hexdigest() != digest:
        raise ConfigError(f"{origin} does not match its sha256 pin")
    return document.parse(content, shown)


def _allowed(url: str, root: Path) -> bool:
    path = unquote(unquote(urlsplit(url).path))
    if ".." in re.split(r"[/\\]", path) or "\\" in url:
        return False
    prefixes = allowed_prefixes(root)
    # The whole host must match: https://example.com is also a prefix of https://example.com.test.
    return any(url.startswith(p) and p.split("/")[2:3] == url.split("/")[2:3] for p in prefixes)


def _fetch(url: str, shown: str) -> bytes:
    import requests

    def download() -> bytes:
        with requests.get(url, stream=True, timeout=FETCH_SECONDS, allow_redirects=False) as reply:
            if reply.status_code != 200:
                raise ConfigError(f"{shown} answered HTTP {reply.status_code}")
            content = b""
            for chunk in reply.iter_content(2**16):
                content += chunk
                if len(content) > document.MAX_BYTES:
                    break
            return content

    try:
        return BackgroundCall(download, "fullsend-fetch").result(FETCH_SECONDS)
    except ConfigError:
        raise
    except TimeoutError:
        raise ConfigError(f"{shown} was not fetched within {FETCH_SECONDS} s") from None
    except Exception as error:  # the library's own words can quote a password in the URL
        raise ConfigError(f"{shown} cannot be fetched ({type(error).__name__})") from None


# --------------------------------------------------------------------------------------------------
# Reads a run's limits from a fullsend harness file and the bases that it inherits from.

_MAX_ANCESTORS = 5
_DEFAULT_TIMEOUT_MINUTES = 30
_KEYS = ("max_cost_usd", "timeout_minutes", "validation_loop", "model", "base")
_LOOP_KEYS = ("script", "max_iterations", "feedback_mode", "schema")
_NOT_IN_A_HARNESS = ("hard_cap", "max_tokens", "max_turns", "max_tool_calls", "max_plan_percent")
_CAP_LOOKALIKE = re.compile(r"(max)?(cost|budget|spend)(usd|limit|cap)?")


@dataclass
class Harness:
    """The settings of a fullsend harness that a run uses, with those of its bases applied."""

    path: Path
    max_cost_usd: float = 0.0
    timeout_minutes: float = _DEFAULT_TIMEOUT_MINUTES
    model: str = ""
    max_iterations: int = 1
    feedback: bool = False
    script: Path | None = None
    schema: Path | None = None
    # The script was named by a base from the network, and so is never run.
    remote_script: bool = False

    def run_arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments for a run, where `given` outranks the file.

        The file's own cap is soft, as fullsend's contract has it.
        """
        hard_cap = bool(given.get("proxy")) or "max_cost_usd" in given or not self.max_cost_usd
        return {
            "name": self.path.stem,
            "max_cost_usd": self.max_cost_usd,
            "max_iterations": self.max_iterations,
            "timeout_minutes": self.timeout_minutes,
            "model": self.model,
            "hard_cap": hard_cap,
            **given,
        }


def load_harness(path: Path, fullsend_dir: Path | None = None) -> Harness:
    """Read a harness file and its bases. Raises `ConfigError` if one is not valid.

    Without `fullsend_dir`, that directory is looked for above the file.
    """
    root = (fullsend_dir or _find_fullsend_dir(path)).resolve()
    harness = Harness(path)
    for fields, remote in reversed(_inheritance_chain(path, root)):
        _warn_of_ignored_keys(fields)
        if fields["max_cost_usd"]:  # by presence: an explicit 0 lifts an inherited cap
            harness.max_cost_usd = fields["max_cost_usd"].amount()
        if fields["timeout_minutes"]:
            harness.timeout_minutes = _minutes(fields["timeout_minutes"]) or harness.timeout_minutes
        harness.model = fields["model"].text() or harness.model
        _apply_loop(harness, fields["validation_loop"], root, remote)
    return harness


def _find_fullsend_dir(path: Path) -> Path:
    folders = path.resolve().parents
    marks = *CONFIG_FILES, ".fullsend-cache"
    for depth, folder in enumerate(folders):
        if folder.name == ".fullsend" or (depth < 3 and any((folder / m).exists() for m in marks)):
            return folder
    return next((folder.parent for folder in folders[:2] if folder.name == "harness"), folders[0])


def _inheritance_chain(path: Path, root: Path) -> list[tuple[Field, bool]]:
    """Return the harness and then its ancestors, each with whether it came from the network."""
    fields = document.load(path)
    here = path.resolve()
    chain = [(fields, False)]
    seen = {str(here)}
    while reference := fields["base"].text():
        base = fields["base"]
        remote = "://" in reference
        if not remote:
            _, named_by_remote = chain[-1]
            if named_by_remote:
                base.fail("of a remote harness must be an https URL with #sha256=")
            try:
                here = (here.parent / reference).resolve()
            except (OSError, RuntimeError, ValueError):
                base.fail(f"{reference} is not a usable path")
            if not here.is_relative_to(root):
                base.fail(
                    f"{reference} is outside the fullsend directory {root}; see --fullsend-dir"
                )
        identity = reference if remote else str(here)
        if identity in seen:
            base.fail("leads round in a cycle")
        if len(chain) > _MAX_ANCESTORS:
            base.fail(f"makes a chain of more than {_MAX_ANCESTORS} ancestors")
        seen.add(identity)
        try:
            fields = read_remote_base(reference, root) if remote else document.load(here)
        except ConfigError as error:
            base.fail(f"cannot be used: {error}")
        chain.append((fields, remote))
    return chain


def _minutes(field: Field) -> int:
    """Return a field as whole minutes, as upstream has them, and warn if that drops a fraction."""
    minutes = field.amount()
    if minutes != int(minutes):
        log.warning(
            f"{field.source}: {field.name} is whole minutes, so {minutes:g} is {int(minutes)}"
        )
    return int(minutes)


def _apply_loop(harness: Harness, loop: Field, root: Path, remote: bool) -> None:
    """Set the harness's `validation_loop`, which replaces the inherited one whole, as upstream."""
    if not loop:
        return
    iterations = loop["max_iterations"].number() if loop["max_iterations"] else 1
    if not math.isfinite(iterations) or iterations > 2**53:
        loop["max_iterations"].fail("must be a finite whole number")
    harness.max_iterations = max(1, int(iterations))
    harness.feedback = loop["feedback_mode"].choice("none", "append", "") == "append"
    script, schema = loop["script"].text(), loop["schema"].text()
    if (harness.script or harness.remote_script) and not script:
        log.warning(f"{loop.source}: validation_loop replaces its base's whole, and has no script")
    harness.remote_script = bool(script) and (remote or "://" in script)
    harness.script = root / script if script and not harness.remote_script else None
    harness.schema = root / schema if schema and not remote else None


def _warn_of_ignored_keys(fields: Field) -> None:
    # Both are legal, but are also what a template or an export leaves when it fails.
    if not fields:
        log.warning(f"{fields.source} is empty, and so sets no cap")
    elif "max_cost_usd" in fields.entries() and not fields["max_cost_usd"]:
        log.warning(f"{fields.source}: max_cost_usd is empty, and so counts as absent")
    loop = fields["validation_loop"]
    for section, known in ((fields, _KEYS), (loop, _LOOP_KEYS)):
        for key, field in section.entries().items():
            if key not in known and (meant := _near_miss(key, known)):
                log.warning(f"{field.source}: {field.name} is ignored; did you mean {meant}?")
    if fields["max_iterations"]:
        log.warning(f"{fields.source}: max_iterations is ignored; it belongs under validation_loop")
    for key in fields.entries().keys() & _NOT_IN_A_HARNESS:
        log.warning(f"{fields.source}: {key} is ignored; give it as a flag, or to Run")
    for key, name in fields.keys_below(depth=4):
        if name.startswith(("validation_loop.", "forge.", "overlays[", "overlays.")):
            if key == "validation_loop":
                log.warning(f"{fields.source}: {name} is not applied")
            is_variable = key.isupper()
            misplaced = bool(_near_miss(key, ("max_cost_usd",))) and not is_variable
        else:  # it may be in an anchor that the top level merges
            misplaced = key == "max_cost_usd" and key not in fields.entries()
        if misplaced:
            log.warning(
                f"{fields.source}: {name} has no effect; max_cost_usd works only at the top level"
            )


def _near_miss(key: str, known: tuple[str, ...]) -> str:
    """Return the known key of which `key` looks like a misspelling, or ""."""

    def letters(name: str) -> str:
        return re.sub("[^a-z]", "", name[:60].lower())

    if "max_cost_usd" in known and _CAP_LOOKALIKE.fullmatch(letters(key)):
        return "max_cost_usd"
    spellings = {letters(name): name for name in known}
    close = difflib.get_close_matches(letters(key), spellings, 1, cutoff=0.85)
    return spellings[close[0]] if close else ""
