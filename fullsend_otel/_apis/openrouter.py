"""What OpenRouter, and xAI's models on any host, add to OpenAI's two APIs."""

from __future__ import annotations

from fullsend_otel._apis.request import TOOL_PROMPT_TOKENS, ModelRequest, ServerTool
from fullsend_otel._core.fields import count, label, table, tables

_SEARCH = ServerTool(5000, 5, ("web_searches",))
_ADVICE_TOKENS = 4096
# Their output limit covers only the text that is shown.
_GROK_REASONING_TOKENS = 4096


def read_routing(request: ModelRequest) -> None:
    body = request.json
    if type(models := body.get("models")) is list:
        request.alternatives = [label(model) for model in models]
    if any("grok" in model for model in (request.model, *request.alternatives)):
        request.added_input += TOOL_PROMPT_TOKENS
        request.unlimited_output = _GROK_REASONING_TOKENS
    for number, tool in enumerate(tables(body.get("tools"))):
        if label(tool.get("type")).startswith("openrouter:"):
            settings, key = table(tool.get("parameters")), ("tools", number, "parameters")
            known = _SEARCH._replace(uses=count(settings.get("max_uses")) or _SEARCH.uses)
            if "advisor" in tool["type"]:
                output = count(settings.get("max_completion_tokens")) or _ADVICE_TOKENS
                model = label(settings.get("model")) or "an advisor"
                known = ServerTool(1000, known.uses, (), (), True, output, model)
            limit_key = (*key, "max_uses") if "web_search" in tool["type"] else ()
            request.tools.append(known._replace(limit_key=limit_key))
    plugins = [plugin.get("id") for plugin in tables(body.get("plugins"))]
    if "web" in plugins or request.model.endswith(":online"):
        request.tools.append(_SEARCH._replace(uses=1))
    if (request.url.hostname or "").endswith("openrouter.ai"):
        # An open model has many providers: some are dearer, and some finish a dropped stream.
        if not request.model.startswith(("anthropic/", "openai/gpt-5", "openai/gpt-6")):
            request.markup, request.runs_on = 2.0, True
        request.usage_key = ()  # it always gives the usage
