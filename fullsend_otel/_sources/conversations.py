"""Takes an agent's conversation, with its subagents', out of one home and puts it into another.

Both ends work in the directory in which the agent runs. A fault is an `OSError`.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
import re
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from fullsend_otel._core.fields import Json, as_dict, as_dicts, as_str, json_object
from fullsend_otel._sources.base import claude_folder, codex_folder, gemini_folder, pi_folder
from fullsend_otel._sources.launchers import flag_value, launch_environment, launched, program_words

# The contents of files, by their paths in the agent's folder.
Files = dict[str, bytes]
_COMMAND_SECONDS = 120
# Claude Code shortens a longer name in a way of its own, but finds a conversation in any folder.
_CLAUDE_NAME_LENGTH = 200


class ConversationStore(ABC):
    """Reads and writes one conversation of the agent CLI that `argv` starts with `env`."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], session: str) -> None:
        self._argv = argv
        self._env = launch_environment(argv, env)
        self._session = session

    @abstractmethod
    def take(self) -> Files:
        """Return the conversation, or nothing if it is not here."""

    @abstractmethod
    def put(self, files: Files) -> None:
        """Store what `take` gave, so that the agent can resume it by its id in this directory."""


class _Claude(ConversationStore):
    def take(self) -> Files:
        if not (transcript := self.transcript()):
            return {}
        # Its folder has the subagents' transcripts, and tools' long results.
        return _read(transcript.parent, [transcript, *transcript.with_suffix("").rglob("*")])

    def put(self, files: Files) -> None:
        project = re.sub("[^a-zA-Z0-9]", "-", os.getcwd())[:_CLAUDE_NAME_LENGTH]
        _write(claude_folder(self._env) / "projects" / project, files)

    def transcript(self) -> Path | None:
        """Return the conversation's file: the latest, if several projects have a copy."""
        copies = claude_folder(self._env).glob(f"projects/*/{self._session}.jsonl")
        return max(copies, key=os.path.getmtime, default=None)


class _Codex(ConversationStore):
    def take(self) -> Files:
        folder = codex_folder(self._env) / "sessions"
        paths = list(folder.glob(f"**/rollout-*-{self._session}.jsonl"))
        if not paths:
            return {}
        children: dict[str, list[tuple[str, Path]]] = {}
        for path in folder.glob("**/rollout-*.jsonl"):
            thread = as_dict(_header(path).get("payload"))
            parent = as_str(thread.get("parent_thread_id"))
            children.setdefault(parent, []).append((as_str(thread.get("id")), path))
        waiting = [self._session]
        while waiting:
            for child, path in children.pop(waiting.pop(), []):
                waiting.append(child)
                paths.append(path)
        return _read(folder, paths)

    def put(self, files: Files) -> None:
        _write(codex_folder(self._env) / "sessions", files)


class _Pi(ConversationStore):
    def take(self) -> Files:
        folder = pi_folder(self._argv, self._env)
        paths = folder.glob("*.jsonl")
        return _read(folder, (path for path in paths if _header(path).get("id") == self._session))

    def put(self, files: Files) -> None:
        # pi goes on only with a conversation that names this directory.
        _write(pi_folder(self._argv, self._env), _with_header(files, cwd=os.getcwd()))


class _Gemini(ConversationStore):
    def take(self) -> Files:
        chats = self._project() / "chats"
        paths = chats.glob("session-*.jsonl")
        own = [path for path in paths if _header(path).get("sessionId") == self._session]
        return _read(chats, [*own, *(chats / self._session).rglob("*")]) if own else {}

    def put(self, files: Files) -> None:
        project = self._project()
        _write(project, {".project_root": os.fsencode(os.getcwd())})
        _write(project / "chats", _with_header(files, projectHash=self._project_hash()))

    def _project(self) -> Path:
        """Return this directory's folder as Gemini CLI finds it: by its list, or by a marker."""
        folder, here = gemini_folder(self._env), os.getcwd()
        with suppress(OSError):
            listed = json_object(folder.with_name("projects.json").read_bytes())
            if name := as_str(as_dict(listed.get("projects")).get(here)):
                return folder / name
        for marker in folder.glob("*/.project_root"):
            if marker.read_bytes().strip() == os.fsencode(here):
                return marker.parent
        return folder / f"project-{self._project_hash()[:12]}"

    @staticmethod
    def _project_hash() -> str:
        return hashlib.sha256(os.fsencode(os.getcwd())).hexdigest()


class _Opencode(ConversationStore):
    """Moves a conversation with opencode's own commands, as it keeps them in a database."""

    def take(self) -> Files:
        files: Files = {}
        waiting = [self._session]
        while waiting:
            if (session := waiting.pop(0)) not in files:
                files[session] = self._call("export", session)
                waiting += self._subagents(json_object(files[session]))
        return files if json_object(files[self._session]) else {}

    def put(self, files: Files) -> None:
        for session, content in files.items():
            with tempfile.NamedTemporaryFile(suffix=".json") as file:
                file.write(content)
                file.flush()
                if session.encode() not in self._call("import", file.name):
                    raise OSError(errno.EIO, "opencode did not import the conversation")

    @staticmethod
    def _subagents(export: Json) -> Iterator[str]:
        for message in as_dicts(export.get("messages")):
            for part in as_dicts(message.get("parts")):
                child = as_str(as_dict(as_dict(part.get("state")).get("metadata")).get("sessionId"))
                if part.get("tool") == "task" and re.fullmatch(r"\w+", child):
                    yield child

    def _call(self, subcommand: str, argument: str) -> bytes:
        # A file, as what does not fit in a pipe is lost when opencode exits.
        with tempfile.TemporaryFile() as output:
            try:
                subprocess.run(
                    [*program_words(self._argv), subcommand, "--pure", argument],
                    env=self._env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.DEVNULL,
                    timeout=_COMMAND_SECONDS,
                    check=True,
                )
            except subprocess.SubprocessError:
                raise OSError(errno.EIO, f"opencode {subcommand} failed") from None
            output.seek(0)
            return output.read()


CONVERSATION_STORES: dict[str, type[ConversationStore]] = {
    "claude": _Claude,
    "codex": _Codex,
    "pi": _Pi,
    "gemini": _Gemini,
    "opencode": _Opencode,
}


def _header(path: Path) -> Json:
    with suppress(OSError), path.open("rb") as file:
        return json_object(file.readline(2**22))
    return {}


def _with_header(files: Files, **fields: str) -> Files:
    """Return the files with new values for these fields, in each first line that has them."""
    changed = dict(files)
    for name, content in files.items():
        first, newline, rest = content.partition(b"\n")
        if fields.keys() <= (header := json_object(first)).keys():
            changed[name] = json.dumps(header | fields).encode() + newline + rest
    return changed


def _read(folder: Path, paths: Iterable[Path]) -> Files:
    # A link could lead to any file of the user's.
    regular = (path for path in paths if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(folder)): path.read_bytes() for path in regular}


def _write(folder: Path, files: Files) -> None:
    """Write files in `folder`. One that has all of its content already, and more, is kept."""
    if any(PurePath(name).is_absolute() or ".." in PurePath(name).parts for name in files):
        raise OSError(errno.EINVAL, "a file of the conversation leads out of the agent's folder")
    for name, content in files.items():
        path = folder / name
        if not (path.is_file() and path.read_bytes().startswith(content)):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
                draft.write(content)
            os.replace(draft.name, path)


# --------------------------------------------------------------------------------------------------
# The work tree of its own that Claude Code makes with --worktree.


def worktree_flag(argv: Sequence[str]) -> str | None:
    """Return the word after Claude Code's --worktree, or None if the command has no such flag."""
    program, arguments = launched(argv)
    return flag_value(arguments, "--worktree", "-w") if program == "claude" else None


def has_unnamed_worktree(argv: Sequence[str]) -> bool:
    """Return whether the command has Claude Code make a work tree with a name of its own choice."""
    name = worktree_flag(argv)
    return name is not None and (not name or name.startswith("-"))


def worktree_name(argv: Sequence[str], session: str) -> str:
    """Return the name of the work tree that a conversation began in, or "" if it is not known."""
    with suppress(OSError):
        if transcript := _Claude(argv, os.environ, session).transcript():
            with transcript.open("rb") as file:
                states = (json_object(line) for line in file if b'"worktree-state"' in line)
                trees = (as_dict(state.get("worktreeSession")) for state in states)
                return next(filter(None, (as_str(tree.get("worktreeName")) for tree in trees)), "")
    return ""
