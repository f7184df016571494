"""Takes the work out of one git checkout, and puts it into another at the same base commit."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._run.environment import child_environment
from fullsend_otel._supervision.work_tree import current_commit, git_output, tree_root

_NAMED_PATHS = 5
_GIT_SETTINGS = (
    *("-c", f"core.hooksPath={os.devnull}"),
    *("-c", "core.splitIndex=false"),
    # The loose objects that we write are thrown away, so compressing them is wasted time.
    *("-c", "core.looseCompression=0"),
)


class Work(Struct, frozen=True):
    """All that differs from a base commit. Packs store it, so fields may only be added."""

    # Commits, which are empty in a repository that has none.
    base: str
    head: str
    # The full name of the branch, or empty if HEAD is detached.
    branch: bytes
    # The trees of the index, and of the files that git does not ignore.
    staged: str
    files: str
    # A git pack file, with what these have beyond the base.
    objects: bytes
    # Repositories inside this one whose own work is not carried.
    left_out: list[bytes]


def named_paths(paths: Iterable[bytes]) -> str:
    """Return the first few of these paths, for a message."""
    names = sorted(path.decode(errors="replace") for path in paths)
    more = len(names) - _NAMED_PATHS
    return ", ".join(names[:_NAMED_PATHS]) + (f" and {more:,} more" if more > 0 else "")


class Checkout:
    """The git checkout that holds the current directory. Every fault is a `ConfigError`."""

    def __init__(self) -> None:
        if not (root := tree_root()):
            raise ConfigError(f"a pack needs git, and {Path.cwd()} is in no checkout")
        self.root = root
        self._head = current_commit()
        self._env = child_environment()

    def take(self, base: str | None, is_ours: Callable[[Path], bool], most_bytes: int) -> Work:
        """Return the work since `base`, but for new files of ours. Nothing is changed.

        Raises `OverflowError` if it is larger than `most_bytes`.
        """
        base = self._head if base is None else base
        with self._scratch() as scratch:
            if self._run("ls-files", "--unmerged"):
                raise ConfigError("git is in the middle of a merge; finish it, or abort it")
            staged = self._text("write-tree")
            self._run("add", "--update")
            new = _split(self._run("ls-files", "-z", "--others", "--exclude-standard"))
            new = {path for path in new if not is_ours(self._path(path))}
            repositories = {path for path in new if path.endswith(b"/")}
            self._add(new - repositories)
            files = self._text("write-tree")
            wanted = [*filter(None, [self._head]), staged, files]
            if base:
                wanted += [f"^{base}", f"^{base}^{{tree}}"]
            name = self._text("pack-objects", "-q", "--revs", f"{scratch}/work", lines=wanted)
            objects = scratch / f"work-{name}.pack"
            if objects.stat().st_size > most_bytes:
                raise OverflowError
            left_out = sorted(repositories | self._changed_submodules(base))
            return Work(
                base, self._head, self._branch(), staged, files, objects.read_bytes(), left_out
            )

    def check(self, work: Work) -> None:
        """Raise unless `put` can bring the work here and lose nothing. Nothing is changed."""
        if self._head not in (work.base, work.head):
            raise ConfigError(
                f"the pack's work is based on the commit {work.base or '(none)'}, and this "
                f"checkout is at {self._head or '(none)'}; check out the pack's base"
            )
        with self._scratch():
            self._run("index-pack", "--stdin", given=work.objects)
            start = self._tree_of(self._head)
            wanted = [*filter(None, [work.head]), work.staged, work.files]
            self._run("rev-list", "--objects", "--quiet", *wanted, "--not", "--all")
            staged = self._text("write-tree")
            lost = self._differing(start, staged) & self._differing(staged, work.staged)
            lost &= self._differing(start, work.staged)
            files = self._local_files(start, work)
            lost |= self._differing(start, files) & self._differing(files, work.files)
            if lost:
                raise ConfigError(
                    f"the pack's work would overwrite local changes to {named_paths(lost)}; move "
                    "them away, or use a clean checkout"
                )
            self._run("read-tree", "-m", "-u", "--dry-run", files, work.files)

    def put(self, work: Work) -> None:
        """Give this checkout the commits, index and files of a work that has passed `check`."""
        self._run("index-pack", "--stdin", given=work.objects)
        start = self._tree_of(self._head)
        self._run("read-tree", "-m", "-i", start, work.staged)
        with self._scratch():
            self._run("read-tree", "-m", "-u", self._local_files(start, work), work.files)
        if not work.head:
            return
        branch = os.fsdecode(work.branch)
        is_new = branch and git_output(self.root, "rev-parse", "--verify", branch) is None
        if is_new or (branch and work.branch == self._branch()):
            self._run("update-ref", branch, work.head)
            self._run("symbolic-ref", "HEAD", branch)
        elif work.head != self._head:  # No branch is moved that the agent did not work on here.
            self._run("update-ref", "--no-deref", "HEAD", work.head)

    def _local_files(self, start: str, work: Work) -> str:
        """Make the index `start`, but with what is here now wherever the work writes.

        Returns that tree. Ignored files count too, as git would overwrite them without a word.
        """
        self._run("read-tree", start)
        paths = self._differing(start, work.files, "--ignore-submodules")
        in_the_way = set()
        for name in paths:
            path = self._path(name)
            blocks = [each for each in path.parents if each.is_symlink() or each.is_file()]
            if blocks:
                in_the_way.add(blocks[-1])
            elif path.is_dir() and not path.is_symlink():
                inside = path.rglob("*")
                in_the_way |= {each for each in inside if each.is_symlink() or each.is_file()}
            elif os.path.lexists(path):
                in_the_way.add(path)
        self._run("update-index", "-z", "--force-remove", "--stdin", given=_joined(paths))
        self._add({os.fsencode(path.relative_to(self.root)) for path in in_the_way})
        return self._text("write-tree")

    def _changed_submodules(self, base: str) -> set[bytes]:
        changes = "diff-index", "-z", "--ignore-submodules=none", self._tree_of(base)
        fields = self._run(*changes).split(b"\0")
        pairs = zip(fields[::2], fields[1::2], strict=False)
        return {path for modes, path in pairs if modes.split()[1] == b"160000"}

    def _add(self, paths: set[bytes]) -> None:
        self._run("update-index", "--add", "--replace", "-z", "--stdin", given=_joined(paths))

    def _differing(self, tree: str, other: str, *flags: str) -> set[bytes]:
        return _split(self._run("diff-tree", "-r", "-z", "--name-only", *flags, tree, other))

    def _tree_of(self, commit: str) -> str:
        return commit or self._text("hash-object", "-t", "tree", "--stdin")

    def _branch(self) -> bytes:
        return (git_output(self.root, "symbolic-ref", "HEAD") or b"").strip()

    def _path(self, name: bytes) -> Path:
        return self.root / os.fsdecode(name)

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """Have git write its objects and its index to a temporary folder, for the block."""
        index, objects = (
            self.root / self._text("rev-parse", "--git-path", name) for name in ("index", "objects")
        )
        usual = self._env
        with tempfile.TemporaryDirectory(prefix="fullsend-otel-") as name:
            folder = Path(name)
            (folder / "info").mkdir()
            (folder / "info/alternates").write_bytes(os.fsencode(objects))
            with suppress(FileNotFoundError):
                shutil.copy2(index, folder / "index")
            self._env = usual | {"GIT_INDEX_FILE": f"{name}/index", "GIT_OBJECT_DIRECTORY": name}
            try:
                yield folder
            finally:
                self._env = usual

    def _text(self, *arguments: str, lines: Iterable[str] = ()) -> str:
        given = "".join(f"{line}\n" for line in lines).encode()
        return os.fsdecode(self._run(*arguments, given=given).removesuffix(b"\n"))

    def _run(self, *arguments: str, given: bytes = b"") -> bytes:
        done = subprocess.run(
            ["git", *_GIT_SETTINGS, *arguments],
            cwd=self.root,
            env=self._env,
            input=given,
            capture_output=True,
        )
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip()[-500:]
            raise ConfigError(f"git {arguments[0]} failed: {cause}")
        return done.stdout


def _split(output: bytes) -> set[bytes]:
    return set(filter(None, output.split(b"\0")))


def _joined(paths: Iterable[bytes]) -> bytes:
    return b"".join(path + b"\0" for path in sorted(paths))
