"""One file per agent CLI: lines in, usage events out."""

from fullsend_otel._runtimes.base import Runtime
from fullsend_otel._runtimes.claude import Claude
from fullsend_otel._runtimes.codex import Codex
from fullsend_otel._runtimes.gemini import Gemini
from fullsend_otel._runtimes.opencode import Opencode
from fullsend_otel._runtimes.pi import Pi

RUNTIMES: dict[str, type[Runtime]] = {
    runtime.name: runtime for runtime in (Claude, Codex, Pi, Opencode, Gemini)
}
