"""Finds a request's provider and API by its URL, and a reply's usage and plan by their shape."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from fullsend_otel._apis import anthropic, bedrock, gemini
from fullsend_otel._apis.base import (
    TOOL_PROMPT_TOKENS,
    ModelApi,
    ModelRequest,
    Reply,
    UnitCounts,
    extract,
    tier_name,
)
from fullsend_otel._apis.gemini import Interactions
from fullsend_otel._apis.openai import ChatCompletions, Compaction, Embeddings, Responses
from fullsend_otel._core.fields import Json, as_count, as_dict, as_dicts, as_str, as_usd
from fullsend_otel._core.usage import STANDARD, Billing, PlanUse, PlanWindow, Request, Tokens

# --------------------------------------------------------------------------------------------------
# The hosts that serve model APIs, and the requests to them that are free.

# The providers of genai-prices whose hosts serve little else, and some gateways. Its own patterns
# take too long to load before an agent starts, and a certificate needs plain names.
PROVIDERS = (
    *("api.anthropic.com", "claude.googleapis.com", "api.openai.com", "chatgpt.com"),
    *("generativelanguage.googleapis.com", "cloudcode-pa.googleapis.com", "openrouter.ai"),
    *("api.openrouter.ai", "api.x.ai", "api.mistral.ai", "codestral.mistral.ai", "api.groq.com"),
    *("api.deepseek.com", "api.arcee.ai", "api.avian.io", "inference.baseten.co", "api.meta.ai"),
    *("api.cerebras.ai", "api.cohere.ai", "api.cohere.com", "api.doubleword.ai", "api.z.ai"),
    *("api.fireworks.ai", "router.huggingface.co", "api.minimax.io", "api.minimax.com"),
    *("api.minimaxi.com", "api.moonshot.ai", "api.moonshot.cn", "api.kimi.com", "api.novita.ai"),
    *("oai.endpoints.kepler.ai.cloud.ovh.net", "api.perplexity.ai", "api.quicksilverpro.io"),
    *("api.together.xyz", "api.together.ai", "api.typesafe.ai", "api.voyageai.com"),
    *("open.bigmodel.cn", "api.portkey.ai", "ai-gateway.vercel.sh", "gateway.ai.cloudflare.com"),
    *("opencode.ai", "models.github.ai", "api.deepinfra.com", "api.sambanova.ai"),
)
# Hosts that are named by region or by customer. A certificate can only be limited to their domain.
FAMILIES = {
    "api.openai.com": r"[a-z0-9-]+",
    "api.x.ai": r"[a-z0-9-]+",
    "githubcopilot.com": r"api(\.[a-z-]+)?",
    "googleapis.com": r"([a-z0-9-]+-)?aiplatform(\.[a-z]+\.rep)?",
    "amazonaws.com": r"bedrock(-agent)?-runtime(-fips)?\.[a-z0-9-]+",
    "api.aws": r"(bedrock-(mantle|runtime)(-fips)?|aws-external-anthropic)\.[a-z0-9-]+",
    "openai.azure.com": r"[a-z0-9-]+",
    "services.ai.azure.com": r"[a-z0-9-]+",
    "cognitiveservices.azure.com": r"[a-z0-9-]+",
}
BASE_URL_VARIABLE = (
    r"((ANTHROPIC|OPENAI|GEMINI|GOOGLE_(GEMINI|VERTEX)|OPENROUTER|AZURE_(OPENAI|AI)|LITELLM_PROXY)"
    r"(_\w+)?|AZURE|MISTRAL|GROQ|XAI|DEEPSEEK|TOGETHER|CEREBRAS|FIREWORKS|COHERE)_(BASE_URL|API_BASE)"
    r"|AZURE_OPENAI_ENDPOINT|CODE_ASSIST_ENDPOINT|AWS_ENDPOINT_URL_BEDROCK_(\w*RUNTIME|MANTLE)"
)
# The variables that hold a key for each host.
_KEYS = {
    "api.anthropic.com": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
    "api.openai.com": ("OPENAI_API_KEY", "CODEX_API_KEY"),
    "generativelanguage.googleapis.com": ("GEMINI_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"),
    "openrouter.ai": ("OPENROUTER_API_KEY",),
    "api.x.ai": ("XAI_API_KEY",),
    "api.mistral.ai": ("MISTRAL_API_KEY",),
    "api.groq.com": ("GROQ_API_KEY",),
    "api.deepseek.com": ("DEEPSEEK_API_KEY",),
    "api.cerebras.ai": ("CEREBRAS_API_KEY",),
    "api.cohere.com": ("COHERE_API_KEY", "CO_API_KEY"),
    "api.fireworks.ai": ("FIREWORKS_API_KEY",),
    "api.moonshot.ai": ("MOONSHOT_API_KEY",),
    "api.perplexity.ai": ("PERPLEXITY_API_KEY",),
    "api.together.xyz": ("TOGETHER_API_KEY",),
    "ai-gateway.vercel.sh": ("AI_GATEWAY_API_KEY",),
}
_BEDROCK_KEYS = ("AWS_BEARER_TOKEN_BEDROCK", "CLAUDE_CODE_USE_BEDROCK")
# Token counts, logins, telemetry, uploads and the like, whatever they carry. Only a path's start
# and end count, as users name the projects and deployments between them.
_FREE = (
    r"(?i)[/:](count[_-]?tokens(:rawPredict)?|input_tokens|computeTokens|(de)?tokenize|cancel|mcp"
    r"|moderations|policy|token|login|ingest|traces|logs|metrics|feedback|files|file_batches"
    r"|threads/\w+/messages|(assistants|agents)(/\w+_\w+)?|analytics-events/events)$"
    r"|^(/api|/v\d\w*)?/(oauth2?|event_logging|telemetry|uploads?|skills)(/|$)"
    r"|/(git-(upload|receive)-pack|info/lfs/objects/batch)$"  # A gateway's host may serve git too.
)
# An agent's own services, and places that only store. They cost money if they name a model.
_FREE_WITHOUT_A_MODEL = (
    r"^/(api|backend-api)/(?!v\d|paas/)|/v1internal:"
    r"|/(conversations|threads|environments|vaults|vector_stores)(/[\w-]+(/items)?)?$"
)


def is_provider_host(host: str) -> bool:
    """Return whether `host` belongs to a known model provider or gateway."""
    return host in PROVIDERS or any(
        host.endswith(f".{domain}") and re.fullmatch(pattern, host.removesuffix(f".{domain}"))
        for domain, pattern in FAMILIES.items()
    )


def hosts_with_a_key(env: Mapping[str, str]) -> list[str]:
    """Return the providers' hosts for which the environment has a key."""
    hosts = [host for host, names in _KEYS.items() if any(map(env.get, names))]
    region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")
    if region and any(map(env.get, _BEDROCK_KEYS)):
        hosts.append(f"bedrock-runtime.{region}.amazonaws.com")
    return hosts


def is_free(path: str) -> bool:
    """Return whether a request to this path of a model host is free, whatever it carries."""
    return bool(re.search(_FREE, path))


def is_free_without_a_model(path: str) -> bool:
    """Return whether a request to this path is free as long as it names no model."""
    return bool(re.search(_FREE_WITHOUT_A_MODEL, path)) and not path.endswith("/runs")


# --------------------------------------------------------------------------------------------------
# Any other endpoint: its request is never edited, and its reply is searched for usage.


class OtherEndpoint(ModelApi):
    """The fallback for any endpoint that no other API knows. It tries each format on the reply."""

    # The paths that are known to cost money, on whatever host.
    path = (
        r"/(v\d\w*|openai)/(.*/)?(messages/batches|images/\w+|audio/\w+|videos|ocr|rerank|embed)$"
        r"|/(publishers/\w+|v1beta)/models/(?P<model>[^/]+):(predict\w*|batch\w+)$"
    )

    def __init__(self, formats: Sequence[ModelApi]) -> None:
        self._formats = formats

    def read_request(self, request: ModelRequest) -> None:
        request.unknown = request.read_only = True
        request.read_limits(("max_tokens",), ("max_output_tokens",), may_add=False)
        request.added_input = TOOL_PROMPT_TOKENS if request.json.get("tools") else 0

    def read_event(self, event: Json, reply: Reply) -> None:
        for api in self._formats:
            api.read_event(event, reply)
        delta = as_dict(event.get("delta"))
        reply.stop(delta.get("finish_reason") or event.get("done"))
        usage = as_dict(event.get("meta") or delta.get("usage"))
        if "billed_units" in usage:  # Cohere
            reply.take(event, usage)
        elif "eval_count" in event:  # Ollama
            prompt, output = as_count(event.get("prompt_eval_count")), as_count(event["eval_count"])
            reply.take(event, {"prompt_tokens": prompt, "completion_tokens": output})

    def read_usage(self, usage: Json, base_url: str) -> UnitCounts | None:
        if "billed_units" in usage:
            return extract(usage, "cohere", "default", "embeddings")
        if "input_token_details" in usage:  # OpenAI's audio
            return extract(usage, "openai", "realtime")
        details = as_dict(usage.get("input_tokens_details"))
        if "image_tokens" in details and "cached_tokens" not in details:
            return extract(usage, "openai", "images") or None
        return None


# --------------------------------------------------------------------------------------------------
# Finds the API of a request by its path, and reads a reply's usage by its shape.

# One for each format of reply. Where a usage has the keys of two, the first counts.
_FORMATS = (
    ChatCompletions(),
    Responses(),
    anthropic.Messages(),
    bedrock.Converse(),
    gemini.GenerateContent(),
    Interactions(),
)
OTHER = OtherEndpoint(_FORMATS)
APIS = (
    *_FORMATS,
    Embeddings(),
    Compaction(),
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
        cost_is_billed=True,
        id=reply.id,
        billing=billing,
        details={unit: n for unit, n in (*reply.fees.items(), *counts.items()) if n},
    )
    # A stated cost is that of the whole request.
    others = [] if request.cost_usd else reply.side_requests
    return [request, *(replace(each, billing=billing) for each in others)]


def billing_of(tier: str, usage: Json) -> Billing:
    """Return the service tier and speed at which a reply's usage is priced."""
    tier = tier_name(tier or usage.get("service_tier"))
    billing = Billing(service_tier=tier, speed=as_str(usage.get("speed")))
    return STANDARD if billing == STANDARD else billing


def stated_cost(usage: Json) -> float | None:
    """Return the dollars that a usage states, as OpenRouter's, Perplexity's and xAI's do, or None.

    With the user's own key, OpenRouter's `cost` is only its fee, so the provider's cost is added.
    """
    cost = as_usd(as_dict(usage.get("cost")).get("total_cost", usage.get("cost")))
    if ticks := as_count(usage.get("cost_in_usd_ticks")):
        return ticks / 1e10
    if not usage.get("is_byok"):
        return cost
    upstream = as_usd(as_dict(usage.get("cost_details")).get("upstream_inference_cost"))
    return upstream + (cost or 0.0) if upstream else None


# --------------------------------------------------------------------------------------------------
# Reads the usage in a whole response that a caller gives to `record()`.

_TAKES = (
    "record() takes a response of Anthropic, OpenAI, Gemini or Bedrock Converse, or a LangChain "
    "message"
)
_ONE_HOUR = "ephemeral_1h_input_tokens"


def read_response(response: object) -> tuple[list[Request], int]:
    """Return the requests in what `record()` was given, and how many tool calls they ask for."""
    if dump := getattr(response, "model_dump", None):
        response = dump(warnings=False, by_alias=True)
    if not isinstance(response, Mapping):
        raise TypeError(f"{_TAKES}, not {type(response).__name__}; give a cost as cost_usd=")
    if "total_cost_usd" in response:
        raise ValueError("this is an agent's event and no API response; pass it to feed()")
    body = dict(response)
    reply = Reply()
    OTHER.read_event(body, reply)
    if "input_tokens" in as_dict(body.get("usage_metadata")):
        return [_langchain_request(body)], len(as_dicts(body.get("tool_calls"))) or reply.tool_calls
    if requests := requests_of(reply):
        return requests, reply.tool_calls
    raise ValueError(
        f"the response has no usage that can be read. {_TAKES}. Of a stream, record the final "
        'message, or the last chunk under stream_options={"include_usage": True}'
    )


def _langchain_request(message: Json) -> Request:
    usage, about = as_dict(message.get("usage_metadata")), as_dict(message.get("response_metadata"))
    read, written = (as_dict(usage.get(f"{side}_token_details")) for side in ("input", "output"))

    def summed(details: Json, *endings: str) -> int:
        # A service tier's name can come first, as in priority_cache_read.
        return sum(as_count(value) for key, value in details.items() if key.endswith(endings))

    prompt = as_count(usage.get("input_tokens"))
    tokens = Tokens.from_prompt(
        prompt=prompt,
        output=max(
            as_count(usage.get("output_tokens")), as_count(usage.get("total_tokens")) - prompt
        ),
        cache_read=summed(read, "cache_read"),
        cache_write=max(summed(read, "cache_creation"), summed(read, "5m_input_tokens", _ONE_HOUR)),
        reasoning=summed(written, "reasoning"),
    )
    raw = as_dict(about.get("usage") or about.get("token_usage"))
    # LangChain keeps the provider's own usage, and the items of a Responses reply as its content.
    reply = Reply()
    OTHER.read_event({"usage": raw, "output": message.get("content")}, reply)
    requests = requests_of(reply)
    details = dict(requests[0].details) if requests else {}
    details |= reply.fees | {"input_audio_tokens": summed(read, "audio")}
    details |= {"output_audio_tokens": summed(written, "audio")}
    return Request(
        as_str(about.get("model_name") or about.get("model")),
        replace(tokens, cache_write_1h=summed(read, _ONE_HOUR)),
        cost_usd=stated_cost(raw),
        cost_is_billed=True,
        id=as_str(about.get("id") or message.get("id")),
        billing=billing_of(as_str(about.get("service_tier")), raw),
        details={unit: n for unit, n in details.items() if n},
    )


# --------------------------------------------------------------------------------------------------
# Reads from an exchange's headers whether a subscription pays for it, and how full its plan is.

_CLAUDE = "anthropic-ratelimit-unified-"
_CODEX = "x-codex-"
# As seconds this is the year 9999, and a later time cannot be shown as a date.
_TOO_LARGE = 253_370_764_800


def plan_use(request: ModelRequest, headers: Mapping[str, str]) -> PlanUse | None:
    """Return what a reply's headers tell of a Claude or ChatGPT plan, or None if there is none.

    In doubt the plan does not pay, so that a bill is never shown as smaller than it is.
    """
    return _claude(request, headers) or _chatgpt(request, headers)


def _claude(request: ModelRequest, headers: Mapping[str, str]) -> PlanUse | None:
    # A login alone shows nothing: Console accounts have such tokens too, and are billed.
    windows = tuple(
        # Rounded, as 0.57 * 100 is less than 57.
        PlanWindow("claude", name, round(share * 100, 6), _time(headers, f"{_CLAUDE}{name}-reset"))
        for name in ("5h", "7d")
        if (share := _number(headers, f"{_CLAUDE}{name}-utilization")) is not None
    )
    claim = headers.get(f"{_CLAUDE}representative-claim", "")
    if not (windows or claim.startswith(("five_hour", "seven_day"))):
        return None
    is_extra_usage = (
        # The plan has rejected it, so if it is served that is for money.
        headers.get(f"{_CLAUDE}status") == "rejected"
        or _is_true(headers, f"{_CLAUDE}overage-in-use")
        or claim == "overage"
    )
    has_api_key = bool(request.headers.get("x-api-key"))
    return PlanUse(pays=not (is_extra_usage or has_api_key), windows=windows)


def _chatgpt(request: ModelRequest, headers: Mapping[str, str]) -> PlanUse | None:
    windows = tuple(filter(None, (_codex_window(headers, key) for key in ("primary", "secondary"))))
    has_login = "chatgpt-account-id" in request.headers or "/backend-api/" in request.url.path
    if not (windows or has_login):
        return None
    # Credits are spent once a window is full. A workspace that pays by use has only credits.
    has_room = bool(windows) and all(window.percent < 100 for window in windows)
    has_credits = any(
        _is_true(headers, f"{_CODEX}credits-{kind}") for kind in ("has-credits", "unlimited")
    )
    return PlanUse(pays=has_login and (has_room or not has_credits), windows=windows)


def _codex_window(headers: Mapping[str, str], key: str) -> PlanWindow | None:
    percent = _number(headers, f"{_CODEX}{key}-used-percent")
    minutes = int(_number(headers, f"{_CODEX}{key}-window-minutes") or 0)
    resets_at = _time(headers, f"{_CODEX}{key}-reset-at")
    if percent is None or not (percent or minutes or resets_at):  # A plan may lack this window.
        return None
    return PlanWindow("chatgpt", _length(minutes) if minutes else key, percent, resets_at)


def _length(minutes: int) -> str:
    """Return a length of time such as `5h` or `7d`."""
    for unit, size in (("d", 24 * 60), ("h", 60)):
        if minutes % size == 0:
            return f"{minutes // size}{unit}"
    return f"{minutes}m"


def _number(headers: Mapping[str, str], name: str) -> float | None:
    """Return a header's value if it is a number that is neither negative nor absurd."""
    try:
        number = float(headers.get(name, ""))
    except ValueError:
        return None
    return number if 0 <= number < _TOO_LARGE else None


def _time(headers: Mapping[str, str], name: str) -> int:
    """Return a header's seconds since 1970, or 0 if it has none."""
    return int(_number(headers, name) or 0)


def _is_true(headers: Mapping[str, str], name: str) -> bool:
    return headers.get(name, "").strip().lower() in ("true", "1")
