import os
import sys

import pytest

from support.collector import GrpcCollector, HttpCollector
from support.webhook import webhook_server

_FOREIGN_PREFIXES = ("OTEL_", "FULLSEND_", "GITHUB_", "TRACE", "CLAUDE", "ANTHROPIC", "OPENAI")
_WORK_ITEM_VARIABLES = (
    "ISSUE_KEY",
    "ISSUE_NUMBER",
    "PR_NUMBER",
    "ORIGINATING_URL",
    "GITLAB_ISSUE_URL",
)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has a folder and a state directory of its own, and none of the user's settings."""
    for name in list(os.environ):
        if name.startswith(_FOREIGN_PREFIXES) or name in (*_WORK_ITEM_VARIABLES, "CI"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("FULLSEND_OTEL_DIR", str(tmp_path / "runs"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("CODEX_HOME", str(tmp_path / "codex"))
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.chdir(tmp_path)
    yield
    # Or its metrics would go on to a port that another test's server may get.
    if exporting := sys.modules.get("fullsend_otel._telemetry.metric_exporter"):
        exporting._pipeline.cache_clear()


@pytest.fixture
def collector():
    with HttpCollector() as running:
        yield running


@pytest.fixture(params=[HttpCollector, GrpcCollector], ids=["http", "grpc"])
def any_collector(request):
    with request.param() as running:
        yield running


@pytest.fixture
def webhook():
    with webhook_server() as running:
        yield running
