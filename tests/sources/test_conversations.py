"""Which of an agent's files are carried, and where they may be put."""

import json
from pathlib import Path

import pytest

from fullsend_otel._sources.conversations import CONVERSATION_STORES


def test_codexs_subagents_are_carried_and_other_threads_are_not():
    folder = Path("home/.codex/sessions/2026/01/02")
    folder.mkdir(parents=True)
    for thread, parent in {"a": None, "b": "a", "c": "b", "x": None, "y": "x"}.items():
        header = {"type": "session_meta", "payload": {"id": thread, "parent_thread_id": parent}}
        (folder / f"rollout-1-{thread}.jsonl").write_text(f"{json.dumps(header)}\n")
    files = CONVERSATION_STORES["codex"](["codex"], {"HOME": "home"}, "a").take()
    assert sorted(files) == [f"2026/01/02/rollout-1-{thread}.jsonl" for thread in "abc"]


@pytest.mark.parametrize("name", ["../settings.json", "{here}/settings.json"])
def test_nothing_is_written_outside_the_agents_folder(name):
    store = CONVERSATION_STORES["claude"](["claude"], {"HOME": "home"}, "a")
    with pytest.raises(OSError, match="leads out"):
        store.put({"a.jsonl": b"", name.format(here=Path.cwd()): b""})
    assert not list(Path().rglob("*.json*"))
