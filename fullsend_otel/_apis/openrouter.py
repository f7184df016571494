"""What OpenRouter, and xAI's models on any host, add to OpenAI's two APIs."""

from __future__ import annotations

from fullsend_otel._apis.request import TOOL_PROMPT_TOKENS, ModelRequest, ServerTool
from fullsend_otel._core.fields import count, label, table, tables

_SEARCH = ServerTool(tokens=5000, uses=5, fees=("web_searches",))
_ADVICE_TOKENS = 4096
# The output limit of Grok models covers only the text that is shown.
_GROK_REASONING_TOKENS = 4096


def read_routing(request: ModelRequest) -> None:
    """Fill in what OpenRouter's other models, tools and markup, or a Grok model, may cost."""
    body = request.json
    models = body.get("models")
    if type(models) is list:
        request.alternatives = [label(model) for model in models]
    if any("grok" in model for model in (request.model, *request.alternatives)):
        request.added_input += TOOL_PROMPT_TOKENS
        request.unlimited_output = _GROK_REASONING_TOKENS
    for number, tool in enumerate(tables(body.get("tools"))):
        if label(tool.get("type")).startswith("openrouter:"):
            settings = table(tool.get("parameters"))
            key = ("tools", number, "parameters")
            known = _SEARCH._replace(uses=count(settings.get("max_uses")) or _SEARCH.uses)
            if "advisor" in tool["type"]:
                known = ServerTool(
                    tokens=1000,
                    uses=known.uses,
                    rereads=True,
                    output=count(settings.get("max_completion_tokens")) or _ADVICE_TOKENS,
                    model=label(settings.get("model")) or "an advisor",
                )
            limit_key = (*key, "max_uses") if "web_search" in tool["type"] else ()
            request.tools.append(known._replace(limit_key=limit_key))
    plugins = [plugin.get("id") for plugin in tables(body.get("plugins"))]
    if "web" in plugins or request.model.endswith(":online"):
        request.tools.append(_SEARCH._replace(uses=1))
    if (request.url.hostname or "").endswith("openrouter.ai"):
        # An open model has many providers: some are dearer, and some finish a dropped stream.
        if not request.model.startswith(("anthropic/", "openai/gpt-5", "openai/gpt-6")):
            request.markup = 2.0
            request.runs_on = True
        request.usage_key = ()  # it always gives the usage
