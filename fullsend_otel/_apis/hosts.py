"""The hosts that serve model APIs, and the requests to them that are free."""

from __future__ import annotations

import re
from collections.abc import Mapping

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
)
# An agent's own services, and places that only store. They cost money if they name a model.
_FREE_WITHOUT_A_MODEL = (
    r"^/(api|backend-api)/(?!v\d|paas/)|/v1internal:"
    r"|/(conversations|threads|environments|vaults|vector_stores)(/[\w-]+(/items)?)?$"
)


def is_a_providers(host: str) -> bool:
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
