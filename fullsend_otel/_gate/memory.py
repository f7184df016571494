"""What the gate has learnt from a run's earlier requests."""

from __future__ import annotations

from dataclasses import dataclass, field

from fullsend_otel._core.fields import KeyPath
from fullsend_otel._gate.conversations import Conversations
from fullsend_otel._gate.input_bound import InputBounds


@dataclass
class Memory:
    """The sizes, prices and rejections seen so far, which all of a run's requests share."""

    bounds: InputBounds = field(default_factory=InputBounds)
    conversations: Conversations = field(default_factory=Conversations)
    # In output tokens.
    longest_reply: int = 0
    # By the name that was asked for: the model that last answered, and how far above the listed
    # price its stated cost has been.
    answered_by: dict[str, str] = field(default_factory=dict)
    markups: dict[str, float] = field(default_factory=dict)
    # The edits that were rejected: by which host, for which model or for any, and at which key.
    rejected: set[tuple[str, str, KeyPath]] = field(default_factory=set)
