"""Finds the program that a command line really runs, behind `npx`, `env`, `sh -c` and the like."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import PurePath

# Each launcher, with those of its options that take the next word as a value.
_LAUNCHERS = {
    "env": "-u --unset -C --chdir",
    "timeout": "-s --signal -k --kill-after",
    "gtimeout": "-s --signal -k --kill-after",
    "nice": "-n --adjustment",
    "ionice": "-c -n",
    "stdbuf": "-i -o -e",
    "time": "-f --format -o --output",
    "sudo": "-u --user -g --group",
    "npx": "-p --package --registry",
    "npm": "--package --registry",
    "bunx": "-p --package",
    **dict.fromkeys(["nohup", "setsid", "caffeinate", "exec", "command", "node", "bun"], ""),
    **dict.fromkeys(["pnpm", "pnpx", "yarn", "mise", "uv", "poetry"], ""),
}
# What these start is no child of ours, and does not get our environment.
_REMOTE_LAUNCHERS = ("docker", "docker-compose", "podman", "nerdctl", "kubectl", "oc", "ssh")
_SKIPPED = re.compile(r"-.*|\w+=.*|[\d.]+[smhd]?|x|dlx|run", re.DOTALL)
_CLEARING = {("env", "-i"), ("env", "-"), ("env", "--ignore-environment")}
# The agents' flags whose value is a name of the user's choice, which may be any word.
_NAMING_FLAGS = ("-p", "--profile", "-m", "--model", "--agent", "-n", "--name", "-C", "--cd")
_PACKAGE = re.compile(
    r"(?:^|/)(?:@anthropic-ai/(claude)-code|@openai/(codex)|@[\w-]+/(pi)-coding-agent"
    r"|(opencode)-ai|@google/(gemini)-cli)(?:$|[@/])"
)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|\d?>&\d""", re.DOTALL)


def launched(argv: Sequence[str]) -> tuple[str, Sequence[str]]:
    """Return the name of the program that a command line really runs, and its own arguments."""
    return _parse(argv)[1:]


def launch_variables(argv: Sequence[str]) -> dict[str, str]:
    """Return the variables that the launchers set for the program. One that they unset is empty."""
    words = _parse(argv)[0]
    variables = {}
    for before, word in zip(["", *words], words, strict=False):
        if assignment := re.fullmatch(r"(\w+)=(.*)", word, re.DOTALL):
            variables[assignment[1]] = os.path.expanduser(os.path.expandvars(assignment[2]))
        elif before in ("-u", "--unset"):
            variables[word] = ""
    return variables


def launch_environment(argv: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """Return the program's environment, if the command line is started in the environment `env`."""
    return {**env, **launch_variables(argv)}


def clears_environment(argv: Sequence[str]) -> bool:
    """Return whether a launcher keeps our variables from the program, as `sudo` and `env -i` do."""
    words = [PurePath(word).name for word in _parse(argv)[0]]
    if "sudo" in words and not {"-E", "--preserve-env"} & {*words}:
        return True
    return any(pair in _CLEARING for pair in pairwise(words))


def works_elsewhere(argv: Sequence[str]) -> bool:
    """Return whether a command line starts its work in a container or on another machine."""
    return launched(argv)[0] in _REMOTE_LAUNCHERS


def changes_folder(argv: Sequence[str]) -> bool:
    """Return whether a launcher starts the program in another folder, as `env -C` does."""
    return any(word.partition("=")[0] in ("-C", "--chdir") for word in _parse(argv)[0])


def working_folder(argv: Sequence[str]) -> str:
    """Return the folder that `env -C` and a known agent's own flag choose, or else "."."""
    words, program, own = _parse(argv)
    flags = {"codex": ("-C", "--cd"), "opencode": ("--dir",)}.get(program, ())
    launchers = flag_values(words, "-C", "--chdir")
    return os.path.join(".", *launchers, flag_value(own, *flags) or ".")


def possible_subcommands(arguments: Sequence[str]) -> list[str]:
    """Return the first argument that is no flag and, while that may be a flag's value, the next."""
    found = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        if word == "--":
            break
        if not (word.startswith("-") or before in _NAMING_FLAGS):
            found.append(word)
            if "=" in before or not before.startswith("-"):
                break
    return found


def _parse(argv: Sequence[str]) -> tuple[list[str], str, Sequence[str]]:
    """Split a command line into the launchers' words, the program's name, and its own arguments."""
    words = list(argv)
    index = 0
    earlier: list[str] = []
    takes_value: list[str] | None = None  # until a launcher is met
    while index < len(words):
        word, name = words[index], PurePath(words[index]).name
        if script := _simple_script(words[index:]):
            earlier += words[:index]
            words = script
            takes_value = []
            index = 0
            continue
        if takes_value is not None and (word in takes_value or _SKIPPED.fullmatch(word)):
            if word in takes_value:
                index += 1  # skip the option's value too
        elif name in _LAUNCHERS:
            takes_value = _LAUNCHERS[name].split()
        else:
            package = _PACKAGE.search(word)
            program = package[package.lastindex or 0] if package else name
            return [*earlier, *words[:index]], program, words[index + 1 :]
        index += 1
    return [], "", ()


def with_flag(argv: Sequence[str], flag: str, value: str) -> Sequence[str]:
    """Return `argv` with this value for a flag of the launched program."""
    return with_words(without_flags(argv, {flag: True}), flag, value)


def with_words(argv: Sequence[str], *words: str) -> Sequence[str]:
    """Return `argv` with more arguments for the launched program, before any `--`."""
    own = list(launched(argv)[1])
    if is_script(argv):
        # The shell has yet to expand the script, so it is only added to. The last flag counts.
        return argv if "--" in own else [*argv[:-1], f"{argv[-1].strip()} {shlex.join(words)}"]
    end = len(argv) - len(own) + (own.index("--") if "--" in own else len(own))
    return [*argv[:end], *words, *argv[end:]]


def with_words_after(argv: Sequence[str], flags: Sequence[str], *words: str) -> Sequence[str]:
    """Return `argv` with more arguments right after the last of these flags and its value.

    With none of the flags, the arguments go where `with_words` puts them. A script that has such a
    flag is left as it is.
    """
    own = list(launched(argv)[1])
    own_flags = own[: own.index("--")] if "--" in own else own
    places = [place for place, word in enumerate(own_flags) if word.partition("=")[0] in flags]
    if not places:
        return with_words(argv, *words)
    if is_script(argv):
        return argv
    end = len(argv) - len(own) + places[-1] + (1 if "=" in own[places[-1]] else 2)
    return [*argv[:end], *words, *argv[end:]]


def program_words(argv: Sequence[str]) -> Sequence[str]:
    """Return the launchers and the program, without the program's arguments or a shell."""
    program, own = launched(argv)
    return [program] if is_script(argv) else argv[: len(argv) - len(own)]


def is_script(argv: Sequence[str]) -> bool:
    """Return whether the program's arguments are in a script, which can only be added to."""
    return bool(_simple_script(argv[-3:]))


def without_flags(argv: Sequence[str], takes_value: Mapping[str, bool]) -> Sequence[str]:
    """Return `argv` without these flags of the launched program. A script is left as it is."""
    own = [] if is_script(argv) else list(launched(argv)[1])
    kept = list(argv[: len(argv) - len(own)])
    while own and own[0] != "--":
        word = own.pop(0)
        flag, equals, _ = word.partition("=")
        if flag not in takes_value:
            kept.append(word)
        elif takes_value[flag] and not equals and own and not own[0].startswith("-"):
            del own[0]
    return [*kept, *own]


def flag_value(arguments: Sequence[str], *names: str) -> str | None:
    """Return the value of the last of these flags, or None if there is none."""
    values = flag_values(arguments, *names)
    return values[-1] if values else None


def flag_values(arguments: Sequence[str], *names: str) -> list[str]:
    """Return the value of each of these flags before any `--`, in order."""
    values = []
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if word == "--":
            break
        name, equals, value = word.partition("=")
        if name in names:
            values.append(value if equals else following)
    return values


def _is_shell(program: str, flag: str) -> bool:
    """Return whether these two words run the next one as a script."""
    is_shell = PurePath(program).name in ("sh", "bash", "zsh", "dash")
    return is_shell and bool(re.fullmatch(r"-[a-z]*c", flag))


def _simple_script(words: Sequence[str]) -> list[str]:
    """Return the script's words, if this is `sh -c SCRIPT` and the script is a single command."""
    if len(words) != 3 or not _is_shell(words[0], words[1]):
        return []
    script = words[2].strip()
    if re.search(r"[;&|()`#\n]", _QUOTED.sub("", script)):
        return []
    try:
        return shlex.split(script.replace("\\\n", ""))
    except ValueError:
        return []


# --------------------------------------------------------------------------------------------------
# Takes the values of variables out of a command that is to be stored, as any may be a key.

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SECRET_NAME = re.compile(r"(?i).*(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS|HEADERS)")
_SECRET_FLAG = re.compile(
    r"(?s)--((?:[a-z]+-)*api[-_]?key|(?:api-|auth-|access-)?token|password)(=.*)?"
)
_VALUE = re.compile(r"[^-;&|()<>\\\n]")
_HARMLESS = re.compile(
    r"(?s)(\w*PATH|HOME|\w+_HOME|\w+_DIR|LANG|LC_\w+|TZ|TERM|SHELL)=.*|\w+=(\d?|true|false)"
)
_SHELL_WORD = re.compile(r"""(?s)(?:[^\s;&|()'"\\]|\\.|'[^']*'|"(?:\\.|[^"\\])*")+|[;&|()\n]""")


def without_values(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return `argv` with $NAME for each value that may be a key, and those names."""
    words = list(argv)
    names = []
    for place, start, name in _values_to_hide(argv):
        words[place] = f"{start}${name}"
        names.append(name)
    for place in range(2, len(words)):
        if any(_is_shell(word, words[place - 1]) for word in words[: place - 1]):
            words[place], in_script = script_without_values(words[place])
            names += in_script
    return words, names


def script_without_values(script: str) -> tuple[str, list[str]]:
    """Return a shell script that takes its keys from the environment, and their names."""
    words = list(_SHELL_WORD.finditer(script))
    names: list[str] = []
    for place, start, name in reversed(_values_to_hide([word[0] for word in words])):
        word = words[place]
        if not re.search(r"[$`]", re.sub(r"'[^']*'", "", word[0])):  # or the shell works it out
            script = f'{script[: word.start()]}{start}"${name}"{script[word.end() :]}'
            names.insert(0, name)
    return script, names


def with_values(argv: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """Return a command from `without_values` with these variables' values put back."""
    words = list(argv)
    for place, start, _ in _values_to_hide(argv):
        name = words[place].removeprefix(f"{start}$")
        if name != words[place] and name in values:
            words[place] = start + values[name]
    return words


def _values_to_hide(words: Sequence[str]) -> list[tuple[int, str, str]]:
    """Return where a command has values that may be secrets.

    Those are the values of any variable after `env`, and of a variable or flag named like a key.
    Each result is the word's index, its text before the value, and a variable to replace the value.
    """
    found = []
    follows_env = False
    for place, (before, word) in enumerate(pairwise(["", *words])):
        if (flag := _SECRET_FLAG.fullmatch(word)) and flag[2]:
            found.append((place, f"--{flag[1]}=", _variable_for(flag[1], flag[2][1:])))
        elif (flag := _SECRET_FLAG.fullmatch(before)) and not flag[2] and _VALUE.match(word):
            found.append((place, "", _variable_for(flag[1], word)))
        elif assignment := _ASSIGNMENT.fullmatch(word):
            name = assignment[1]
            if (follows_env or _SECRET_NAME.fullmatch(name)) and not _HARMLESS.fullmatch(word):
                found.append((place, f"{name}=", name))
        elif not (word.startswith(("-", "\\\n")) or before in _LAUNCHERS["env"].split()):
            follows_env = PurePath(word).name in ("env", "sudo", "export")
    return found


def _variable_for(flag: str, value: str) -> str:
    """Return the variable that a flag's value came from, or else a name made from the flag."""
    named = (name for name, given in os.environ.items() if given == value)
    return next(filter(_SECRET_NAME.fullmatch, named), flag.upper().replace("-", "_"))
