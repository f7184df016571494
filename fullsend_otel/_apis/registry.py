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
    openai_chat.Embeddings(),
    openai_responses.Compaction(),
    anthropic.MessagesOnVertex(),
    bedrock.InvokeModel(),
    gemini.CodeAssist(),
    gemini.EmbedContent(),
    gemini.CachedContents(),
    OTHER,
)


def api_at(path: str) -> tuple[ModelApi, re.Match[str] | None]:
    """Return the API that a POST to `path` calls, and the match of its pattern, if any."""
    for api in APIS:
        if match := re.search(api.path, path):
            return api, match
    return OTHER, None


def polled_id(path: str) -> str:
    """Return the id of the earlier reply that a request to `path` fetches, or ""."""
    matches = (re.search(api.poll_path, path) for api in APIS if api.poll_path)
    return next((match["id"] for match in matches if match and not api_at(path)[1]), "")


def requests_of(reply: Reply, base_url: str = "") -> list[Request]:
    """Return the request that a reply answers, then any that the server made for it.

    The list is empty if the reply has no usage that can be read.
    """
    if not reply.usage:
        return []
    readings = (api.read_usage(reply.usage, base_url) for api in (OTHER, *_FORMATS))
    counts = next(filter(None, readings), None)
    if not counts:
        return []
    # What is left in `counts` after these goes into the request's details.
    tokens = Tokens.from_prompt(
        prompt=counts.pop("input_tokens", 0),
        output=counts.pop("output_tokens", 0),
        cache_read=counts.pop("cache_read_tokens", 0),
        cache_write=counts.pop("cache_write_tokens", 0),
        reasoning=counts.pop("output_reasoning_tokens", 0),
    )
    tokens = replace(tokens, cache_write_1h=counts.pop("cache_write_1h_tokens", 0))
    billing = billing_of(reply.tier, reply.usage)
    stated = stated_cost(reply.usage)
    request = Request(
        reply.model,
        tokens,
        cost_usd=reply.cost_usd if stated is None else stated,
        id=reply.id,
        billing=billing,
        details={unit: n for unit, n in (*reply.fees.items(), *counts.items()) if n},
    )
    # A stated cost is that of the whole request.
    others = [] if request.cost_usd else reply.side_requests
    return [request, *(replace(each, billing=billing) for each in others)]


def billing_of(tier: str, usage: Json) -> Billing:
    """Return the service tier and speed at which a reply's usage is priced."""
    tier = gemini.tier_name(tier or usage.get("service_tier"))
    billing = Billing(service_tier=tier, speed=label(usage.get("speed")))
    return STANDARD if billing == STANDARD else billing


def stated_cost(usage: Json) -> float | None:
    """Return the dollars that a usage states, as OpenRouter's, Perplexity's and xAI's do, or None.

    With the user's own key, OpenRouter's `cost` is only its fee, so the provider's cost is added.
    """
    cost = money(table(usage.get("cost")).get("total_cost", usage.get("cost")))
    if ticks := count(usage.get("cost_in_usd_ticks")):
        return ticks / 1e10
    if not usage.get("is_byok"):
        return cost
    upstream = money(table(usage.get("cost_details")).get("upstream_inference_cost"))
    return upstream + (cost or 0.0) if upstream else None
