"""Readers that turn each agent CLI's output into usage events, and what each needs at launch."""

from fullsend_otel._sources.base import Runtime
from fullsend_otel._sources.claude import Claude
from fullsend_otel._sources.codex import Codex
from fullsend_otel._sources.gemini import Gemini
from fullsend_otel._sources.opencode import Opencode
from fullsend_otel._sources.pi import Pi

RUNTIMES: dict[str, type[Runtime]] = {
    runtime.name: runtime for runtime in (Claude, Codex, Pi, Opencode, Gemini)
}
