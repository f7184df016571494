"""Follows the conversations that pass the gate: which are at work, and what they have used."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass

from fullsend_otel._apis.reply import Reply
from fullsend_otel._apis.request import ModelRequest
from fullsend_otel._core.bounded import drop_oldest
from fullsend_otel._core.fields import label
from fullsend_otel._core.repeats import Repeats, digest
from fullsend_otel._core.stop import Stop
from fullsend_otel._core.tool_calls import ToolCalls
from fullsend_otel._core.usage import NO_USAGE, Context, Tokens, Usage
from fullsend_otel._gate.input_bound import Bound

_RECENT_REPLIES = 8
_REMEMBERED = 32
_REMEMBERED_TASKS = 2000
# The header that marks a subagent's request, and the one that has its id.
_SUBAGENT_HEADERS = {
    "x-claude-code-agent-id": "x-claude-code-agent-id",
    "x-openai-subagent": "thread-id",
    "x-opencode-parent-session-id": "x-opencode-session-id",
}


@dataclass(eq=False)
class Conversation:
    """What is known of the main agent's or a subagent's conversation, as of its last reply."""

    # Its last reply called tools or was cut short, so another request is due.
    at_work: bool = False
    # What a last request would have to be allowed, and what it would likely use.
    last_most: Usage = NO_USAGE
    last_likely: Usage = NO_USAGE
    # It gets no further request.
    is_over: bool = False
    reply_id: str = ""
    # A checksum of the tool calls in its last reply, or 0 if there were none.
    calls_crc: int = 0
    # The history id and number of parts of the last request whose tool results were noted.
    # They tell a new request from one that is sent again.
    answered: tuple[str, int] = ("", 0)


class Conversations:
    """The conversations of one iteration, and how far their wrap-up has come."""

    def __init__(self) -> None:
        # Set once the agent has been asked to wrap up.
        self.stop: Stop | None = None
        self.main_has_answered = False
        self.cache_is_missed = False
        self.repeats = Repeats()
        # For each recent reply: its output, and the tokens by which its input had grown.
        self.recent: deque[tuple[int, int]] = deque(maxlen=_RECENT_REPLIES)
        self._tool_calls = ToolCalls()
        # The type of subagent that each task was given to, by the hash of the task's text.
        self._tasks: dict[int, str] = {}
        # Oldest first.
        self._by_opening: dict[int, Conversation] = {}
        self._lock = threading.Lock()

    def of(self, request: ModelRequest, bound: Bound) -> Conversation:
        """Return the conversation that a request belongs to, starting one if need be."""
        with self._lock:
            known = self._by_opening
            if request.history_id:
                for each in known.values():
                    if each.reply_id == request.history_id:
                        return each
            if len(known) >= _REMEMBERED and bound.outline.opening not in known:
                # Forget the oldest idle one, or else the oldest after the main agent's.
                idle = (key for key, each in known.items() if not each.at_work)
                del known[next(idle, list(known)[1])]
            return known.setdefault(bound.outline.opening, Conversation())

    def note_calls(self, reply: Reply) -> None:
        """Take the tool calls and subagent tasks that a reply has shown so far out of it.

        They are noted as they come, since a subagent may start before the reply that calls for it
        has ended.
        """
        with self._lock:
            for call in reply.tool_names.items():
                self._tool_calls.called(*call)
            self._tasks |= reply.tasks
            drop_oldest(self._tasks, _REMEMBERED_TASKS)
        reply.tool_names, reply.tasks = {}, {}

    def context_of(self, request: ModelRequest, bound: Bound) -> Context:
        """Return where a request stands in its conversation, and which subagent made it."""
        outline, headers = bound.outline, request.headers
        named = (headers.get(own) for sign, own in _SUBAGENT_HEADERS.items() if sign in headers)
        subagent_id = label(next(named, ""))
        task_types = filter(None, map(self._tasks.get, outline.first_texts))
        return Context(
            conversation=request.kept_as or f"{subagent_id} {outline.opening}",
            subagent_id=subagent_id,
            subagent_type=next(task_types, ""),
            results=tuple(self._tool_calls.sized(*result) for result in request.tool_results),
            follows=request.history_id,
            messages=outline.messages,
            system=outline.system,
            tools=outline.tools,
        )

    def at_work(self) -> list[Conversation]:
        """Return the conversations from which another request is due.

        The main agent's comes first, as it waits for its subagents.
        """
        with self._lock:
            return [each for each in self._by_opening.values() if each.at_work]

    def note_results(self, conversation: Conversation, request: ModelRequest, bound: Bound) -> None:
        """Give a request's tool results, with the calls that they answer, to the loop detector."""
        position = request.history_id, len(bound.parts)
        if request.tool_results and conversation.calls_crc and position != conversation.answered:
            conversation.answered = position
            self.repeats.add(
                conversation,
                conversation.calls_crc,
                digest([result for _, result in request.tool_results]),
            )

    def note_reply(self, conversation: Conversation, request: ModelRequest, reply: Reply) -> None:
        """Note a reply's id and tool calls, and whether its conversation goes on."""
        conversation.at_work = bool(reply.calls_crc) or reply.stopped_at_limit
        conversation.reply_id = request.kept_as or reply.id
        conversation.calls_crc = reply.calls_crc

    def note_usage(self, bound: Bound, tokens: Tokens) -> None:
        """Note a reply's length, how much its input had grown, and whether it missed the cache."""
        earlier = bound.earlier_tokens
        growth = max(0, tokens.prompt - earlier) if earlier else 0
        self.recent.append((tokens.output, growth))
        if earlier:
            self.cache_is_missed = tokens.cache_read < earlier / 2
