"""A request to any model API: what its cost depends on, and where it may be edited."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import SplitResult

from fullsend_otel._core.fields import Json, KeyPath, count, tables, value_at

# The provider's own instructions on how to call tools or to keep to a schema.
TOOL_PROMPT_TOKENS = 1000
# A reply with less room than this is not worth its input.
_LEAST_OUTPUT = 256
LEAST_THINKING = 1024
# The most that a model writes. A higher limit would be an error.
_MAX_OUTPUT = {
    r"gpt-5.*-chat|gpt-4o(?!-2024-05)|chatgpt": 16_384,
    r"gpt-5-pro": 272_000,
    r"gpt-[5-9]": 128_000,
    r"gpt-4\.1|gemini.*image": 32_768,
    r"gpt-?[34]|claude-3-(haiku|opus|sonnet)": 4096,
    r"^o\d": 100_000,
    r"gemini-(1|2\.0)": 8192,
    r"gemini": 65_536,
    r"nova-(micro|lite|pro)": 10_000,
}
# For other models that varies by version and host. This is the highest limit that most accept.
_ACCEPTED_LIMIT = {
    r"claude-3[.-]5|command-?r|jamba|titan": 4096,
    r"claude.*[4-9]": 32_000,
    r"meta\.llama|llama-?4|qwen\.qwen3-32|gemma|command-a|nova-premier": 8000,
    r"": 16_384,
}


class ServerTool(NamedTuple):
    """A tool that the provider runs while it answers, and the allowance for each use of it."""

    # The input tokens that one use adds.
    tokens: int
    # How many uses are held where the money allows.
    uses: int
    # The price list's names for the fees of which a use may cost one.
    fees: tuple[str, ...] = ()
    # Where the API takes a limit on its uses.
    limit_key: KeyPath = ()
    # After each use the whole conversation is paid for again, with the results so far.
    rereads: bool = False
    # What is written for each use outside the output limit, and by which other model, if any.
    output: int = 0
    model: str = ""


class Counting(NamedTuple):
    """The provider's endpoint that counts a request's input."""

    path: str
    # The keys of the request that it takes, and the key of its answer.
    keys: tuple[str, ...]
    result_key: str = "input_tokens"
    covers_history: bool = False


@dataclass
class ModelRequest:
    """A request to a model API, in terms that all APIs share.

    The gate makes it from what was sent, and the API's `read_request` fills in the rest.
    """

    url: SplitResult
    # With lower-case names.
    headers: Mapping[str, str]
    body: bytes
    json: Json
    model: str
    # The address up to the API's own path. The price list knows providers by it.
    base_url: str
    streams: bool = False
    # No byte may change, as in a request that is signed or compressed.
    sealed: bool = False

    # The input. Where the API wraps the request, `wrapper` is the key that holds it.
    wrapper: str = ""
    # Tokens that the provider adds, such as its own prompts.
    added_input: int = 0
    # The id of what the server keeps and puts before the input.
    history_id: str = ""
    # The id under which the server will keep the conversation, if the request names one.
    kept_as: str = ""
    counting: Counting | None = None

    # The output. Each limit that is set, and where one may be added if none is.
    limits: dict[KeyPath, int] = field(default_factory=dict)
    new_limit_key: KeyPath = ()
    # The most that it writes with no limit, if that is not the model's own most.
    default_limit: int | None = None
    least_output: int = _LEAST_OUTPUT
    # Its client ends its work at a reply that is cut short, so a share of what is left will not do.
    needs_whole_reply: bool = False
    # Budgets for thinking, which must stay under the limit.
    thinking: dict[KeyPath, int] = field(default_factory=dict)
    answers: int = 1
    # An allowance for output that the limit does not cover.
    unlimited_output: int = 0
    # The price list's names for dearer kinds of output that it asks for.
    output_kinds: tuple[str, ...] = ()

    # It offers tools that its client runs, and leaves the choice to the model.
    offers_tools: bool = False
    # What those tools have returned since the last reply, each after the id of its call.
    tool_results: list[tuple[object, object]] = field(default_factory=list)
    # The edit that adds the wrap-up note after all that it has.
    note: dict[KeyPath, object] = field(default_factory=dict)

    # The price.
    tier: str = ""
    speed: str = ""
    # Other models that may answer instead, and those that may be paid to answer after it.
    alternatives: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    # From this much input the server first has the model write a summary.
    compacts_from: int = 0
    tools: list[ServerTool] = field(default_factory=list)
    # Fees that are due whatever the reply says, by the price list's names.
    fees: dict[str, int] = field(default_factory=dict)
    # How far the host's price may be above the listed one.
    markup: float = 1.0

    # The reply. A stream gives its usage only if this key is set to true.
    usage_key: KeyPath = ()
    # The client may fail on the event that this adds.
    hides_usage: bool = True
    # The provider finishes a stream that nobody reads.
    runs_on: bool = False
    # Nothing is known of this endpoint.
    unknown: bool = False

    def read_limits(self, *keys: KeyPath, may_add: bool = True) -> None:
        """Note the output limits that the body sets at these keys.

        If it sets none, a limit may be added at the first key, unless `may_add` is false.
        """
        values = {key: value_at(self.json, key) for key in keys}
        self.limits |= {key: count(value) for key, value in values.items() if count(value)}
        # Hosts differ on what 0 means, so it is left as it is.
        self.new_limit_key = keys[0] if may_add and 0 not in values.values() else ()

    def read_thinking(self, *keys: KeyPath) -> None:
        """Note the thinking budgets at these keys, which raise the least useful output limit."""
        self.thinking |= {key: n for key in keys if (n := count(value_at(self.json, key)))}
        self.least_output = _LEAST_OUTPUT
        if self.thinking:
            self.least_output += LEAST_THINKING

    def add_note_to(self, key: KeyPath, item: object) -> None:
        """Plan the wrap-up note as `item` at the end of the list at `key`, if there is a list."""
        items = value_at(self.json, key)
        if type(items) is list:
            self.note = {(*key, len(items)): item}

    def own_limit(self, key: KeyPath, otherwise: int) -> int:
        """Return the positive number that the body has at `key`, or else `otherwise`."""
        return count(value_at(self.json, key)) or otherwise

    @property
    def known_max_output(self) -> int | None:
        """The most output tokens, by the request's limit or else its API's or model's, if known."""
        if self.limits or self.default_limit is not None:
            return max(self.limits.values(), default=self.default_limit)
        return self._by_model(_MAX_OUTPUT)

    @property
    def highest_limit(self) -> int:
        """The highest output limit that may be written into the request."""
        known = self.known_max_output
        if known is not None:
            return known
        return self._by_model(_ACCEPTED_LIMIT) or 0

    def _by_model(self, sizes: Mapping[str, int]) -> int | None:
        name = self.model.lower().rpartition("/")[2]
        return next((size for known, size in sizes.items() if re.search(known, name)), None)


def since_last_reply(items: object, is_the_models: Callable[[Json], object]) -> list[Json]:
    """Return the items that the client has added to a conversation since the model's last one."""
    added = takewhile(lambda item: not is_the_models(item), reversed(tables(items)))
    return list(added)[::-1]
