"""A pack: one encrypted file with all that a stopped run needs to go on elsewhere.

The file is a line that gives its version, a salt, and a Fernet token as plain bytes. In the token
is a `Pack`, as MessagePack that zlib has compressed. Every fault is a `ConfigError`.
"""

from __future__ import annotations

import os
import re
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from msgspec.structs import replace

from fullsend_otel._cli.resuming import enter
from fullsend_otel._cli.stopped_runs import StoppedRun, without_secrets
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._log import log
from fullsend_otel._run.environment import PACK_KEY, child_environment
from fullsend_otel._sources.conversations import (
    CONVERSATION_STORES,
    ConversationStore,
    Files,
    worktree_flag,
)
from fullsend_otel._sources.launchers import flag_value, launched, with_values, working_folder
from fullsend_otel._stores.files import open_private
from fullsend_otel._stores.run_directory import (
    DamagedRun,
    StoppedCommand,
    decode_command,
    encode_command,
)
from fullsend_otel._stores.run_record import RunRecord
from fullsend_otel._supervision.checkout import Checkout, Work, named_paths

# --------------------------------------------------------------------------------------------------
# The file.

MOST_BYTES = 256 * 2**20
_VERSION = 1
_MAGIC = b"fullsend-otel pack "
_SALT_BYTES = 16
_SHORTEST_SECRET = 16
_HOW_TO_MAKE_A_KEY = "make one with `openssl rand -base64 32`, and keep it as a secret"


class Pack(msgspec.Struct, frozen=True):
    """What a pack holds. It is stored, so fields may only be added."""

    # As in metrics.json and command.json.
    record: bytes
    command: bytes
    # The top of the checkout that it was made in.
    root: bytes
    work: Work
    conversation: Files


def take_secret(for_a_new_pack: bool) -> bytes:
    """Return the packs' secret, and remove it from the environment so that no child gets it."""
    secret = os.environ.pop(PACK_KEY, "").strip()
    if not (secret or for_a_new_pack):
        raise ConfigError(f"set {PACK_KEY} to the key that the pack was made with")
    if not secret:
        raise ConfigError(f"a pack is always encrypted, so set {PACK_KEY}: {_HOW_TO_MAKE_A_KEY}")
    if for_a_new_pack and len(secret) < _SHORTEST_SECRET:
        raise ConfigError(
            f"{PACK_KEY} must have at least {_SHORTEST_SECRET} characters: {_HOW_TO_MAKE_A_KEY}"
        )
    return os.fsencode(secret)


def seal(pack: Pack, secret: bytes) -> bytes:
    """Return the content of a pack's file."""
    plain = msgspec.msgpack.encode(pack)
    if len(plain) > MOST_BYTES:
        raise _too_large()
    header = b"%s%d\n%s" % (_MAGIC, _VERSION, os.urandom(_SALT_BYTES))
    return header + urlsafe_b64decode(_cipher(secret, header).encrypt(zlib.compress(plain, 1)))


def read_pack(path: Path, secret: bytes) -> Pack:
    """Return what the file holds, once it is known to be whole and made with this secret."""
    try:
        with path.open("rb") as file:
            first_line = file.readline(len(_MAGIC) + 10)
            if not (version := re.fullmatch(_MAGIC + rb"(\d+)\n", first_line)):
                raise ConfigError(f"{path} is not a pack, or its start is damaged")
            if int(version[1]) > _VERSION:
                raise ConfigError(f"{path} was written by a newer fullsend-otel")
            header = first_line + file.read(_SALT_BYTES)
            token = file.read(MOST_BYTES + 2**20)  # with room for what sealing adds
        plain = zlib.decompress(_cipher(secret, header).decrypt(urlsafe_b64encode(token)))
        return msgspec.msgpack.decode(plain, type=Pack)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (InvalidToken, zlib.error, msgspec.DecodeError):
        raise ConfigError(
            f"{path} cannot be opened: {PACK_KEY} is not the key that it was made with, or the "
            "file is damaged or truncated"
        ) from None


def _cipher(secret: bytes, header: bytes) -> Fernet:
    # The whole header is the salt, so a change to it fails as any other does.
    key = Scrypt(salt=header, length=32, n=2**15, r=8, p=1).derive(secret)
    return Fernet(urlsafe_b64encode(key))


def _too_large() -> ConfigError:
    return ConfigError(
        f"the work and the conversation are over a pack's limit of {MOST_BYTES >> 20} MiB; remove "
        "large new files, or have git ignore them"
    )


# --------------------------------------------------------------------------------------------------
# Gathers what a stopped run has left on this machine.


def gather(stopped: StoppedRun, run_dir: Path) -> Pack:
    """Return the pack of a stopped run. It changes to the directory in which the run worked."""
    command = stopped.command
    if worktree_flag(command.argv) is not None:
        raise ConfigError("with claude --worktree the work is in another tree, which is not packed")
    enter(command.directory)
    checkout = Checkout()
    if not Path(working_folder(command.argv)).resolve().is_relative_to(checkout.root):
        raise ConfigError(f"the agent worked outside {checkout.root}, so its work is not packed")
    runs = run_dir.parent.resolve()

    def is_ours(path: Path) -> bool:
        if path.is_relative_to(runs) and path.relative_to(runs).parts[0].startswith("fs-"):
            return True
        with suppress(OSError), open_private(path, "r") as file:
            return re.match(_MAGIC + rb"\d+\n", file.read(len(_MAGIC) + 10)) is not None
        return False

    try:
        work = checkout.take(command.base, is_ours, MOST_BYTES)
        conversations = _conversation_store(command)
        conversation = conversations.take() if conversations else {}
    except OverflowError:
        raise _too_large() from None
    except OSError as error:
        raise ConfigError(f"the run cannot be packed: {error}") from None
    if conversations and not conversation:
        raise ConfigError(
            f"the agent's conversation {command.session} is not here; pack with the HOME and the "
            "other variables that the run had"
        )
    _warn_of_what_is_left_out(work)
    command = replace(without_secrets(command), base=work.base, directory=os.getcwd())
    return Pack(
        record=stopped.record.as_json(),
        command=encode_command(command),
        root=os.fsencode(checkout.root),
        work=work,
        conversation=conversation,
    )


def _conversation_store(command: StoppedCommand) -> ConversationStore | None:
    kind = CONVERSATION_STORES.get(launched(command.argv)[0])
    if not (kind and command.session):
        return None
    env = child_environment()
    argv = with_values(command.argv, {name: env.get(name, "") for name in command.variables})
    return kind(argv, env, command.session)


def _warn_of_what_is_left_out(work: Work) -> None:
    if work.left_out:
        paths = named_paths(work.left_out)
        log.warning(f"the pack lacks the work in submodules and inner repositories: {paths}")


# --------------------------------------------------------------------------------------------------
# Brings a pack into the current checkout.


class Unpacker:
    """Checks that a pack fits the current checkout, and unpacks it. Only `unpack` writes."""

    def __init__(self, pack: Pack) -> None:
        self._pack = pack
        self._checkout = Checkout()
        try:
            record = msgspec.json.decode(pack.record, type=RunRecord)
            command = decode_command(pack.command)
        except (DamagedRun, msgspec.DecodeError) as error:
            raise ConfigError(f"the pack cannot be used: {error}") from None
        self.former_directory = command.directory
        inside = os.path.relpath(command.directory, os.fsdecode(pack.root))
        command = replace(
            command,
            flags=list(map(self._moved, command.flags)),
            argv=list(map(self._moved, command.argv)),
            directory=os.path.normpath(self._checkout.root / inside),
        )
        self.stopped = StoppedRun(record, command)

    def check(self, flags: Sequence[str]) -> None:
        """Raise a `ConfigError` if the checkout has another base, or changes that would be lost.

        It is also raised if one of the run's `flags` names a file that no unpacking will bring.
        """
        self._checkout.check(self._pack.work)
        for flag in ("--harness", "--prices", "--budgets"):
            if not (value := flag_value(flags, flag)):
                continue
            path = Path(self.stopped.command.directory, os.path.expanduser(value)).resolve()
            if not (path.exists() or path.is_relative_to(self._checkout.root)):
                raise ConfigError(
                    f"the run's {flag} file is outside the checkout, so it is not in the pack; "
                    f"put it at {path}"
                )

    def unpack(self) -> None:
        """Put the work and the conversation in place, and change to the job's directory."""
        command = self.stopped.command
        try:
            self._checkout.put(self._pack.work)
            os.makedirs(command.directory, exist_ok=True)  # git keeps no empty folder
            enter(command.directory)
            if conversations := _conversation_store(command):
                conversations.put(self._pack.conversation)
        except OSError as error:
            raise ConfigError(f"the pack cannot be unpacked: {error}") from None
        _warn_of_what_is_left_out(self._pack.work)

    def _moved(self, word: str) -> str:
        """Return a word of the command with its paths in the old checkout led to this one."""
        old = re.escape(os.fsdecode(self._pack.root))
        whole_path = rf"""(?<![^\s=:'"(,]){old}(?=$|[/\s:'";),])"""
        return re.sub(whole_path, lambda _: str(self._checkout.root), word)
