"""Gateways that only an agent's settings or command line name."""

from pathlib import Path

import pytest

from fullsend_otel._proxy.settings import Address, ProxySettings

URL = "https://gateway.test:8443/v1"
CLAUDE = f'{{"env": {{"ANTHROPIC_BASE_URL": "{URL}"}}}}'
OPENCODE = f'{{"provider": {{"own": {{"options": {{"baseURL": "{URL}"}}}}}}}}'


def is_found(argv=(), **env):
    settings = ProxySettings((), {"HOME": str(Path("home").absolute()), **env}, argv)
    return settings.is_model_host(Address("gateway.test", 8443))


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("home/.claude/settings.json", CLAUDE),
        (".claude/settings.local.json", CLAUDE.replace("/", "\\/")),
        ("home/.codex/config.toml", f"[model_providers.own]\nbase_url = '{URL}'\n"),
        ("home/.codex/work.config.toml", f'openai_base_url="{URL}"'),
        ("home/.pi/agent/models.json", f'{{"providers": {{"own": {{"baseUrl":\n"{URL}"}}}}}}'),
        ("home/.config/opencode/opencode.jsonc", f"// ours\n{OPENCODE}"),
        ("opencode.json", OPENCODE.replace(URL, "{env:GATEWAY}/v1")),
        ("home/.gemini/.env", f"export GOOGLE_GEMINI_BASE_URL={URL}\n"),
        (".env", f'GOOGLE_GEMINI_BASE_URL="{URL}"'),
    ],
)
def test_in_a_settings_file(path, text):
    assert not is_found()
    write(path, text)
    assert is_found(GATEWAY="https://gateway.test:8443")


@pytest.mark.parametrize(
    "argv",
    [
        ["claude", "--settings", CLAUDE],
        ["claude", "--settings=own.json"],
        ["sh", "-c", "claude --settings own.json -p go"],
        ["env", f"ANTHROPIC_BASE_URL={URL}", "claude"],
        ["codex", "-c", f'model_providers.own.base_url="{URL}"', "exec"],
        ["./agent.sh"],
    ],
)
def test_on_the_command_line(argv):
    write("own.json", CLAUDE)
    write("agent.sh", f"export OPENAI_BASE_URL={URL}\nexec aider")
    assert is_found(argv)


def test_in_a_folder_or_a_text_that_a_variable_gives():
    write("elsewhere/config.toml", f'base_url = "{URL}"')
    assert is_found(CODEX_HOME="elsewhere")
    assert is_found(OPENCODE_CONFIG_CONTENT=OPENCODE)


def test_other_services_stay_unread():
    write("home/.codex/config.toml", f'# base_url = "{URL}"\n[mcp_servers.a]\nurl = "{URL}"')
    write(".env", f"base_url={URL}\nGITLAB_BASE_URL={URL}")
    write("opencode.json", '{"baseURL": "https://not a host"}')
    assert not is_found(["claude", "-p", f"Set base_url={URL} in the client", "x" * 5000])
