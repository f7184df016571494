"""The help groups the commands by task, and the flags of `run` by purpose."""

import pkgutil
import re
import subprocess
import sys

import click

from fullsend_otel._cli import commands, main

from support import cli


def sections(*command):
    """Each heading of the help, with the first word of each of its rows."""
    text = cli(*command, "--help").stdout
    found = re.findall(r"^(\w.*):\n((?:  .*\n)+)", text, re.MULTILINE)
    return {title: re.findall(r"^  (?:-\w, )?([\w-]+)", rows, re.M) for title, rows in found}


def test_each_command_is_listed_once_under_a_task():
    tasks = sections()
    del tasks["Options"]
    assert next(iter(tasks.items())) == ("Run an agent", ["run", "resume", "pack"])
    listed = [name for names in tasks.values() for name in names]
    modules = [module.name.rstrip("_") for module in pkgutil.iter_modules(commands.__path__)]
    assert sorted(listed) == sorted(modules)


def test_the_list_of_commands_imports_none_of_them():
    program = (
        "import sys; from fullsend_otel._cli import main; main(['-h'], standalone_mode=False); "
        "assert not [name for name in sys.modules if '._cli.commands.' in name]"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


def test_run_shows_the_five_most_used_flags_first():
    five = ["--max-cost-usd", "--validate", "--max-iterations", "--feedback", "--name"]
    assert next(iter(sections("run").items())) == ("Most used", five)


def test_each_flag_of_run_is_explained_once_in_a_small_group():
    groups = sections("run")
    assert groups.pop("Help") == ["--help"]
    assert all(2 <= len(flags) <= 6 for flags in groups.values())
    params = main.get_command(click.Context(main), "run").params
    options = [param for param in params if isinstance(param, click.Option)]
    listed = [flag for flags in groups.values() for flag in flags]
    assert listed == [option.opts[0] for option in options]
    assert all(option.help[0].isupper() for option in options)
