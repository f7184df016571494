"""Reads a reply's usage with the readers that genai-prices ships."""

from __future__ import annotations

from contextlib import suppress

from fullsend_otel._apis.base import UnitCounts
from fullsend_otel._core.fields import Json, count, table

_CACHE_READS = ("cached_tokens", "cache_read_input_tokens", "prompt_cache_hit_tokens")
_CACHE_WRITES = (
    *("cache_creation_input_tokens", "cache_creation_tokens", "cache_write_input_tokens"),
    *("cache_write_tokens", "caching_tokens"),
)


def extract(usage: Json, provider: str, *flavors: str) -> UnitCounts:
    """Return a usage's counts, by the first of the provider's readers that takes it, or none.

    `provider` is an id or an address, and each flavor names one of its readers in genai-prices.
    """
    from genai_prices import extract_usage

    body = dict.fromkeys(("usage", "usageMetadata", "meta"), usage) | {"response": {"usage": usage}}
    for flavor in flavors:
        with suppress(LookupError, ValueError, TypeError, AttributeError):
            if "://" in provider:
                found = extract_usage(body, provider_api_url=provider, api_flavor=flavor)
            else:
                found = extract_usage(body, provider_id=provider, api_flavor=flavor)
            return {unit: count(amount) for unit, amount in vars(found.usage).items()}
    return {}


def openai_counts(usage: Json, base_url: str, flavor: str, prompt: str, output: str) -> UnitCounts:
    """Return the counts of a usage in one of OpenAI's two shapes.

    Many providers and gateways use these shapes, each with additions of its own. `prompt` and
    `output` are the shape's keys for the input and output tokens.
    """
    whole, written, total = (count(usage.get(key)) for key in (prompt, output, "total_tokens"))
    counts = extract(usage | {output: written}, "openai", flavor)
    if not counts:
        return counts
    named = usage | {key: n for key, n in table(usage.get(f"{prompt}_details")).items() if n}
    lifetimes = table(named.get("cache_creation_token_details") or named.get("cache_creation"))
    by_gateways = {
        "cache_read_tokens": max(count(named.get(name)) for name in _CACHE_READS),
        "cache_write_tokens": max(count(named.get(name)) for name in _CACHE_WRITES),
        "cache_write_1h_tokens": count(lifetimes.get("ephemeral_1h_input_tokens")),
        "cache_write_12h_tokens": count(
            table(named.get("cache_write_tokens_details")).get("ttl_12h_tokens")
        ),
    }
    by_provider = extract(usage, base_url, flavor, "default") if base_url else {}
    for unit, amount in (*by_gateways.items(), *by_provider.items()):
        counts[unit] = max(counts.get(unit, 0), amount)
    read, write = counts["cache_read_tokens"], counts["cache_write_tokens"]
    # A gateway may leave the cache out of the input, as Anthropic does.
    if total == whole + written + read + write or whole < read:
        whole += read + write
    elif whole < read + write:
        whole += write
    # xAI and Google count reasoning in the total only.
    if total and not counts.get("output_citation_tokens"):
        counts["output_tokens"] = max(written, total - whole)
    return counts | {"input_tokens": whole}
