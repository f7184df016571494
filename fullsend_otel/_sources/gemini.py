"""Reads Gemini CLI's output. Tokens come once, in the final result, and there is no cost."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from fullsend_otel._core.fields import Json, as_count, as_dict, as_str
from fullsend_otel._core.usage import (
    Counts,
    MissingUsage,
    Notice,
    Request,
    Tokens,
    ToolEnd,
    ToolStart,
    UsageEvent,
)
from fullsend_otel._sources.base import (
    Invocation,
    ProgressLine,
    Runtime,
    ToolPart,
    first_lines,
    gemini_folder,
    said,
    tool_said,
)
from fullsend_otel._sources.launchers import flag_value

_NOT_LIVE = Notice(
    "Gemini CLI gives its usage only at its end, so the hard cap counts its dollars and tokens "
    "only between iterations; --max-turns and --max-tool-calls do hold while it runs"
)

_NO_RESULT = MissingUsage("Gemini CLI ended before it gave its usage")
# Where it cannot ask for permission, Gemini CLI takes these tools away.
_NEED_PERMISSION = ("write_file", "replace", "run_shell_command")


class Gemini(Runtime):
    """The reader of Gemini CLI's `json` and `stream-json` output."""

    name = "gemini"
    output_flags = "--output-format stream-json"
    unattended_words = ("-p", "--prompt")
    free_subcommands = "extensions?|hooks?|mcp|models|skills?"
    permission_flags = "--approval-mode auto_edit, or --approval-mode yolo for commands too"
    session_flags = dict.fromkeys(("--resume", "-r", "--session-id", "--session-file"), True)
    provider = "gcp.gemini"

    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        self._answering = self._at_work = False
        self._awaited_results = 0

    @staticmethod
    def recognises(kind: str, event: Json) -> bool:
        if kind == "init":
            return "session_id" in event and "model" in event
        if kind == "result":
            return "stats" in event and "status" in event
        return not kind and (
            "models" in as_dict(event.get("stats")) or ("session_id" in event and "error" in event)
        )

    @staticmethod
    def prints_usage(arguments: Sequence[str]) -> bool:
        return flag_value(arguments, "--output-format", "-o") in ("json", "stream-json")

    @staticmethod
    def session_in_files(argv: Sequence[str], env: Mapping[str, str], since_ns: int) -> str:
        project = hashlib.sha256(os.fsencode(os.getcwd())).hexdigest()
        headers = first_lines(gemini_folder(env), "*/chats/session-*.jsonl", since_ns)
        return next(
            (as_str(h.get("sessionId")) for h in headers if h.get("projectHash") == project), ""
        )

    def identity(self, kind: str, event: Json) -> Hashable:
        if kind == "init" and self._at_work and self._awaited_results > 0:
            return None  # the start before this one was cut off
        stamp = as_str(event.get("timestamp") or event.get("session_id"))
        return repr(event) if stamp and kind != "message" else None

    def narrate(self, kind: str, event: Json) -> Iterable[ProgressLine]:
        if kind == "tool_use":
            return [tool_said(event.get("tool_name"), event.get("parameters"))]
        if kind == "message" and event.get("role") == "assistant":
            return said("fragment", event.get("content"))
        return said("answer", event.get("response"))

    def tool_parts(self, kind: str, event: Json) -> Iterator[ToolPart]:
        call_id = event.get("tool_id")
        if kind == "tool_use":
            yield ToolPart(call_id, [event.get("tool_name"), event.get("parameters")])
        elif kind == "tool_result":
            # The id stands in for a result that is not shown, so that it never looks like a repeat.
            content = event.get("output") or event.get("error") or call_id
            yield ToolPart(call_id, content, is_result=True)

    def read(self, kind: str, event: Json) -> Iterator[UsageEvent]:
        self._at_work = kind in ("message", "tool_use", "tool_result")
        if kind == "init":
            self.model = as_str(event.get("model"))
            self.finished = False
            self._awaited_results += 1
            if self.invocation.hard_cap:
                yield _NOT_LIVE
        elif kind == "tool_result":
            self._answering = False
            yield ToolEnd(as_str(event.get("tool_id")), failed=event.get("status") == "error")
            self._note_denial(as_dict(event.get("error")))
        elif kind == "tool_use" or (kind == "message" and event.get("role") == "assistant"):
            printed_again = self.finished and self._awaited_results <= 0
            if not (self._answering or printed_again):
                self._answering = True
                yield Counts(turns=1)
            if kind == "tool_use":
                yield ToolStart(as_str(event.get("tool_id")), as_str(event.get("tool_name")))
        elif kind == "result" or (not kind and self.recognises(kind, event)):
            self.finished = True
            self._answering = False
            if kind == "result":  # --output-format json prints no `init`, so none was awaited
                self._awaited_results -= 1
            failed = event.get("status") == "error" or event.get("error")
            self.error = "gemini reported an error" if failed else ""
            self.error_text = str(event.get("error"))
            yield from self._statistics(as_dict(event.get("stats")))

    def close(self) -> list[UsageEvent]:
        super().close()
        return [_NO_RESULT] if self._awaited_results > 0 else []

    def _note_denial(self, error: Json) -> None:
        if error.get("type") in ("tool_not_registered", "policy_violation"):
            message = as_str(error.get("message")).partition("Did you mean")[0]
            self.denied.update(tool for tool in _NEED_PERMISSION if f'"{tool}"' in message)

    def _statistics(self, stats: Json) -> Iterator[UsageEvent]:
        for model, usage in (as_dict(stats.get("models")) or {self.model: stats}).items():
            usage = as_dict(usage)
            # --output-format json nests and renames what stream-json prints.
            tokens = as_dict(usage.get("tokens"))
            prompt = as_count(tokens.get("prompt") or usage.get("input_tokens"))
            prompt += as_count(tokens.get("tool"))
            answer = as_count(tokens.get("candidates") or usage.get("output_tokens"))
            # Only the total includes thinking.
            output = max(
                answer, as_count(tokens.get("total") or usage.get("total_tokens")) - prompt
            )
            cached = as_count(tokens.get("cached") or usage.get("cached"))
            requests = as_count(as_dict(usage.get("api")).get("totalRequests"))
            yield Request(
                as_str(model),
                Tokens.from_prompt(prompt, output, cache_read=cached, reasoning=output - answer),
                turns=requests,
                summed=requests != 1,
            )
        yield Counts(tool_calls=as_count(as_dict(stats.get("tools")).get("totalCalls")))
