"""Agents for tests: recorded output, stand-ins, and the real CLIs.

The real ones start with an empty environment, a fresh HOME and a dummy key.
"""

import json
import socket
import subprocess
from pathlib import Path

from fullsend_otel import Run

from support import COMMAND, RECORDINGS, ROOT
from support.model_api import OWN_HOSTS

PROGRAMS = ROOT / ".tools/agents/node_modules/.bin"
SONNET = "claude-sonnet-4-6"
ARGUMENTS = {
    "claude": f"-p task --verbose --output-format stream-json --model {SONNET} "
    "--permission-mode dontAsk --allowedTools Bash",
    "codex": "exec --json -m gpt-5.5 task",
    "pi": f"--mode json --model anthropic/{SONNET} task",
    "opencode": f"run --pure --format json -m anthropic/{SONNET} task",
    "gemini": "--output-format stream-json -m gemini-3.1-pro-preview -p task",
}
CODEX_CONFIG = """
model_provider = "mock"
check_for_update_on_startup = false
web_search = "disabled"
approval_policy = "never"
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
api_key_model_discovery = false
[model_providers.mock]
name = "mock"
base_url = "{url}/v1"
env_key = "MOCK_API_KEY"
wire_api = "responses"
"""


def recorded(file):
    return (RECORDINGS / file).read_text().splitlines()


def read(*outputs, **arguments):
    """The result of a run of one iteration that is fed these lines, events or lists of them."""
    with Run("test", **arguments) as run, run.iteration() as iteration:
        for output in outputs:
            iteration.feed(output)
    return run.result


def stand_in(name, script):
    """A shell script that goes by an agent's name. It logs its arguments in the file `argv`."""
    Path(name).write_text(f'#!/bin/sh\necho "$*" >> argv\n{script}\n')
    Path(name).chmod(0o755)
    return f"./{name}"


def command(name):
    return [str(PROGRAMS / name), *ARGUMENTS[name].split()]


def default_command(name):
    """As `command`, but with the model that the agent chooses by itself."""
    words = command(name)
    place = words.index("-m" if "-m" in words else "--model")
    return words[:place] + words[place + 2 :]


def tool_call(name, number):
    """A harmless call, different each time so that no agent takes it for a loop."""
    shell = f"echo {number}"
    return {
        "claude": {"name": "Bash", "input": {"command": shell}},
        "codex": {"name": "exec_command", "input": {"cmd": shell}},
        "pi": {"name": "bash", "input": {"command": shell}},
        "opencode": {"name": "bash", "input": {"command": shell, "description": "Count"}},
        "gemini": {"name": "glob", "input": {"pattern": f"*{number}"}},
    }[name]


def wrap(name, url, *args, **options):
    """`fullsend-otel run ARGS`, where agent `name` finds its model at `url`."""
    return run_in_repo(name, url, [*COMMAND, "run", *map(str, args)], **options)


def run_in_repo(name, url, argv, env=None, files=None, stdin=""):
    """Runs `argv` in home/repo, with the settings of agent `name`.

    `files` are added under HOME. A value of None in `env` removes the variable.
    """
    env, repo = prepare(name, url, env, files)
    return subprocess.run(
        argv, cwd=repo, env=env, input=stdin, capture_output=True, text=True, timeout=170
    )


def prepare(name, url, env=None, files=None):
    """The environment and the folder for agent `name`."""
    interfaces = {interface for _, interface in socket.if_nameindex()}
    assert interfaces == {"lo"}, "agents run only in a network namespace: use make test-agents"
    home, repo = Path("home").absolute(), Path("home/repo").absolute()
    for folder in (repo, home / "tmp"):
        folder.mkdir(parents=True, exist_ok=True)
    variables, settings = _settings(name, url)
    for path, content in (settings | (files or {})).items():
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_text(content if isinstance(content, str) else json.dumps(content))
    env = {
        "HOME": str(home),
        "TMPDIR": str(home / "tmp"),
        "PATH": f"{PROGRAMS}:/usr/bin:/bin",
        "LANG": "C.UTF-8",
        "SHELL": "/bin/bash",
        "FULLSEND_OTEL_DIR": str(Path("runs").absolute()),
        **variables,
        **(env or {}),
    }
    env = {key: value for key, value in env.items() if value is not None}
    subprocess.run(["git", "init", "--quiet"], cwd=repo, env=env, check=True)
    return env, repo


def _settings(name, url):
    """On its provider's own host, an agent gets a key and the mock's CA, and no other setting."""
    trusted = dict.fromkeys(
        ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), str(Path("ca.pem").absolute())
    )

    def switches(names):
        return dict.fromkeys(names.split(), "1")

    if name == "claude":
        quiet = switches(
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC DISABLE_TELEMETRY "
            "DISABLE_ERROR_REPORTING DISABLE_AUTOUPDATER"
        )
        if url == f"https://{OWN_HOSTS[name]}":
            return {"ANTHROPIC_API_KEY": "dummy", **trusted}, {}
        return {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "dummy", **quiet}, {}
    if name == "codex" and url == f"https://{OWN_HOSTS[name]}":
        return {"CODEX_API_KEY": "dummy", **trusted}, {}
    if name == "codex":
        return {"MOCK_API_KEY": "dummy"}, {".codex/config.toml": CODEX_CONFIG.format(url=url)}
    if name == "pi":
        quiet = {**switches("PI_OFFLINE PI_SKIP_VERSION_CHECK"), "PI_TELEMETRY": "0"}
        models = {"providers": {"anthropic": {"baseUrl": url}}}
        return {"ANTHROPIC_API_KEY": "dummy", **quiet}, {".pi/agent/models.json": models}
    if name == "opencode":
        features = (
            "AUTOUPDATE MODELS_FETCH DEFAULT_PLUGINS LSP_DOWNLOAD CLAUDE_CODE EXTERNAL_SKILLS"
        )
        quiet = {f"OPENCODE_DISABLE_{feature}": "1" for feature in features.split()}
        config = {
            "autoupdate": False,
            "share": "disabled",
            "enabled_providers": ["anthropic"],
            "provider": {"anthropic": {"options": {"baseURL": f"{url}/v1", "apiKey": "dummy"}}},
        }
        return {"npm_config_offline": "true", **quiet}, {".config/opencode/opencode.json": config}
    settings = {
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
    }
    variables = {
        "GEMINI_API_KEY": "dummy",
        "GOOGLE_GEMINI_BASE_URL": url,
        "GEMINI_CLI_TRUST_WORKSPACE": "true",
    }
    return variables, {".gemini/settings.json": settings}
