"""Finds the API of a request by its path, and reads a reply's usage by its shape."""

from __future__ import annotations

import re

from msgspec.structs import replace

from fullsend_otel._apis import anthropic, bedrock, gemini, openai_chat, openai_responses
from fullsend_otel._apis.base import ModelApi
from fullsend_otel._apis.gemini_interactions import Interactions
from fullsend_otel._apis.other import OtherEndpoint
from fullsend_otel._apis.reply import Reply
from fullsend_otel._core.fields import Json, count, label, money, table
from fullsend_otel._core.usage import STANDARD, Billing, Request, Tokens

# One for each format of reply. Where a usage has the keys of two, the first counts.
_FORMATS = (
    openai_chat.ChatCompletions(),
    openai_responses.Responses(),
    anthropic.Messages(),
    bedrock.Converse(),
    gemini.GenerateContent(),
    Interactions(),
)
OTHER = OtherEndpoint(_FORMATS)
APIS = (
    *_FORMATS,
    *(openai_chat.Embeddings(), openai_responses.Compaction(), anthropic.MessagesOnVertex()),
    *(bedrock.InvokeModel(), gemini.CodeAssist(), gemini.EmbedContent(), gemini.CachedContents()),
    OTHER,
)
_TOKENS = ("input", "output", "cache_read", "cache_write", "output_reasoning", "cache_write_1h")


def api_at(path: str) -> tuple[ModelApi, re.Match[str] | None]:
    """The API that a POST to `path` calls."""
    for api in APIS:
        if match := re.search(api.path, path):
            return api, match
    return OTHER, None


def polled_id(path: str) -> str:
    """The id of the earlier reply that a request to `path` fetches, if it does."""
    matches = (re.search(api.poll_path, path) for api in APIS if api.poll_path)
    return next((match["id"] for match in matches if match and not api_at(path)[1]), "")


def requests_of(reply: Reply, base_url: str = "") -> list[Request]:
    """The request that it answers, then any that the server made for it; none without usage."""
    readings = (api.read_usage(reply.usage, base_url) for api in (OTHER, *_FORMATS))
    if not reply.usage or not (counts := next(filter(None, readings), None)):
        return []
    *plain, one_hour = (counts.pop(f"{name}_tokens", 0) for name in _TOKENS)
    billing = billing_of(reply.tier, reply.usage)
    stated = stated_cost(reply.usage)
    request = Request(
        reply.model,
        replace(Tokens.from_prompt(*plain), cache_write_1h=one_hour),
        reply.cost_usd if stated is None else stated,
        reply.id,
        billing=billing,
        details={unit: n for unit, n in (*reply.fees.items(), *counts.items()) if n},
    )
    # A stated cost is that of the whole request.
    others = [] if request.cost_usd else reply.side_requests
    return [request, *(replace(each, billing=billing) for each in others)]


def billing_of(tier: str, usage: Json) -> Billing:
    tier = gemini.tier_name(tier or usage.get("service_tier"))
    billing = Billing("", tier, label(usage.get("speed")))
    return STANDARD if billing == STANDARD else billing


def stated_cost(usage: Json) -> float | None:
    """OpenRouter, Perplexity and xAI add it. With the user's own key, OpenRouter's is its fee."""
    cost = money(table(usage.get("cost")).get("total_cost", usage.get("cost")))
    if ticks := count(usage.get("cost_in_usd_ticks")):
        return ticks / 1e10
    if not usage.get("is_byok"):
        return cost
    upstream = money(table(usage.get("cost_details")).get("upstream_inference_cost"))
    return upstream + (cost or 0.0) if upstream else None
