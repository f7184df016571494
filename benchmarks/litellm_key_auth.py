"""Gives LiteLLM a key with a budget, and the cost callback that it sets up only with a database."""

import os

import litellm
from litellm.proxy._types import UserAPIKeyAuth
from litellm.proxy.hooks.proxy_track_cost_callback import ProxyDBLogger

litellm.logging_callback_manager.add_litellm_callback(ProxyDBLogger())
litellm.logging_callback_manager.add_litellm_async_success_callback(ProxyDBLogger())


async def auth(request, api_key):
    return UserAPIKeyAuth(api_key=api_key, max_budget=float(os.environ["BUDGET"]))
