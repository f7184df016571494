"""What an agent is given behind the proxy: only what a limit needs."""

import json
import os
import sys
import tomllib
from pathlib import Path

import pytest

from support import cli

CAP = "--max-cost-usd", 1
GATEWAY = {"ANTHROPIC_BASE_URL": "https://model.test"}
LIMIT, PLUGINS = "CLAUDE_CODE_MAX_OUTPUT_TOKENS", "CLAUDE_CODE_PLUGIN_DIRS"
AGENT = """
import json, os, sys
words = sys.argv[1:]
file = words[words.index("--settings") + 1] if "--settings" in words else ""
settings = json.load(open(file)) if os.path.isfile(file) else {}
json.dump({"words": words, "env": dict(os.environ), "settings": settings}, open("given", "w"))
"""


@pytest.fixture(autouse=True)
def home(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content))


def given(name, *words, flags=CAP, env=None):
    """The arguments, the environment and the --settings that a program of this name gets."""
    write(name, f"#!{sys.executable}{AGENT}")
    Path(name).chmod(0o755)
    done = cli("run", *flags, f"./{name}", *words, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(Path("given").read_text())


@pytest.mark.parametrize(
    "env",
    [
        GATEWAY,
        {"CLAUDE_CODE_USE_VERTEX": "1"},
        {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_BEARER_TOKEN_BEDROCK": "dummy"},
    ],
)
def test_claude_code_whose_requests_can_be_edited_gets_no_flag_hook_or_limit(env):
    found = given("claude", "-p", "go", env=env)
    assert found["words"] == ["-p", "go"]
    assert not {LIMIT, PLUGINS} & found["env"].keys()


@pytest.mark.parametrize("env", [{}, {"CLAUDE_CODE_USE_BEDROCK": "1", **GATEWAY}])
def test_claude_code_whose_requests_cannot_be_edited_gets_the_hook_and_a_limit(env):
    found = given("claude", "-p", "go", env=env)
    assert found["settings"]["hooks"].keys() == {"PostToolUse", "PostToolUseFailure"}
    assert found["env"][LIMIT] == "12096"
    assert PLUGINS not in found["env"]


@pytest.mark.parametrize(
    ("flags", "words", "env", "limit"),
    [
        (("--max-cost-usd", 5), (), {}, "44096"),
        (("--max-cost-usd", 5), (), {LIMIT: "9000"}, "9000"),
        (("--max-cost-usd", 5), ("--model", "claude-sonnet-4-6"), {}, "32000"),
        (("--max-cost-usd", 5), ("--model", "unlisted"), {}, "24096"),
        (("--max-tokens", 100_000), (), {}, "24096"),
        (("--max-cost-usd", 20), (), {}, None),
        ((*CAP, "--soft-cap"), (), {}, None),
        ((*CAP, "--no-proxy"), (), {}, None),
    ],
)
def test_the_output_limit_follows_the_runs_limit_and_raises_none(flags, words, env, limit):
    assert given("claude", *words, flags=flags, env=env)["env"].get(LIMIT) == limit


@pytest.mark.parametrize("flags", [(), (*CAP, "--no-wrap-up"), (*CAP, "--no-proxy")])
def test_there_is_no_hook_where_no_note_can_come(flags):
    found = given("claude", flags=flags)
    assert not found["settings"] and PLUGINS not in found["env"]


@pytest.mark.parametrize("form", ["inline", "file"])
def test_the_users_own_settings_and_hooks_stay(form):
    theirs = {"model": "opus", "hooks": {"PostToolUse": [{"matcher": "Edit"}]}, "env": {"A": "1"}}
    write("theirs.json", theirs)
    found = given("claude", "--settings", "theirs.json" if form == "file" else json.dumps(theirs))
    assert found["words"].count("--settings") == 1
    assert found["settings"]["hooks"]["PostToolUse"][0] == {"matcher": "Edit"}
    assert len(found["settings"]["hooks"]["PostToolUse"]) == 2
    assert (found["settings"]["model"], found["settings"]["env"]) == ("opus", {"A": "1"})


def test_the_settings_file_of_an_ended_run_is_left_out_unless_it_had_the_users_own():
    def file_in(found):
        return found["words"][found["words"].index("--settings") + 1]

    ours = file_in(given("claude"))
    merged = file_in(given("claude", "--settings", '{"model": "opus"}'))
    again = given("claude", "--settings", ours, env=GATEWAY)
    assert ours not in again["words"] and again["settings"] == {"env": {}, "hooks": {}}
    write("claude", '#!/bin/sh\necho "$@"')
    assert merged in cli("run", *CAP, "./claude", "--settings", merged).stdout


def test_settings_whose_paths_depend_on_their_folder_are_not_moved():
    write("theirs.json", {"permissions": {"deny": ["Read(/secrets/**)"]}})
    found = given("claude", "--settings", "theirs.json")
    assert found["words"] == ["--settings", "theirs.json"]
    assert PLUGINS in found["env"]


def test_a_script_gets_the_hook_beside_its_own_plugins_unless_that_is_forbidden():
    theirs, ours = given("script", env={PLUGINS: "/theirs"})["env"][PLUGINS].split(os.pathsep)
    assert theirs == "/theirs" and Path(ours, "hooks/hooks.json").exists()
    write("home/.claude/remote-settings.json", {"disableSideloadFlags": True})
    assert PLUGINS not in given("script")["env"]


def test_a_variable_of_ours_that_the_settings_outrank_is_given_again_but_on_no_command_line():
    write("home/.claude/settings.json", {"env": {"https_proxy": "http://other.test:9"}})
    found = given("claude", env=GATEWAY)
    assert found["settings"]["env"] == {"https_proxy": found["env"]["https_proxy"]}
    assert "127.0.0.1" not in " ".join(found["words"])


def test_a_managed_proxy_that_outranks_ours_is_a_proxy_that_cannot_start():
    write("home/.claude/remote-settings.json", {"env": {"https_proxy": "http://other.test:9"}})
    found = given("claude", "-p", "--output-format", "json")
    assert found["words"][-2:] == ["--max-budget-usd", "1"]
    done = cli("run", *CAP, "./claude", "-p")
    assert done.returncode == 2 and "set HTTPS_PROXY there instead" in done.stderr


@pytest.mark.parametrize("name", ["pi", "codex", "opencode", "gemini"])
def test_other_agents_get_only_the_proxy(name):
    found = given(name, "go")
    assert found["words"] == ["go"]
    assert not [variable for variable in found["env"] if variable.startswith("CLAUDE")]


def test_codex_passes_the_proxy_on_to_each_local_server_that_it_loads():
    write(".codex/config.toml", '[mcp_servers.project]\ncommand = "p"')
    users = """
        [mcp_servers.local]
        command = "l"
        env_vars = ["MINE", {name = "B", source = "local"}]
        [mcp_servers.remote]
        url = "https://other.test"
    """

    def servers(trust):
        write("codex/config.toml", f'{users}\n[projects."{Path.cwd()}"]\ntrust_level = "{trust}"')
        own = ["-c", "mcp_servers.flag.command=f"]
        words = given("bin/codex", *own, "exec", "go")["words"]
        assert words[:2] == own and words[-2:] == ["exec", "go"]
        return tomllib.loads("\n".join(words[3:-2:2]))["mcp_servers"]

    assert servers("untrusted").keys() == {"local", "flag"}
    assert (found := servers("trusted")).keys() == {"local", "flag", "project"}
    assert found["local"]["env_vars"][:3] == [
        "MINE",
        {"name": "B", "source": "local"},
        "HTTPS_PROXY",
    ]


def test_a_home_that_the_command_line_gives_codex_is_the_one_that_is_read():
    write("codex/config.toml", '[mcp_servers.usual]\ncommand = "u"')
    write("other/config.toml", '[mcp_servers.other]\ncommand = "o"')
    words = given("bin/codex", "exec", flags=(*CAP, "env", "CODEX_HOME=other"))["words"]
    assert [word.split(".")[1] for word in words[2::2]] == ["other"]


@pytest.mark.parametrize("flags", [CAP, (*CAP, "--no-proxy"), (*CAP, "--validate", "true")])
@pytest.mark.parametrize("words", ["mcp serve", "--verbose mcp list", "auth status"])
def test_a_subcommand_of_claude_code_gets_no_flag(words, flags):
    assert given("claude", *words.split(), flags=flags)["words"] == words.split()
