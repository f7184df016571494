"""Reads from an exchange's headers whether a subscription pays for it, and how full its plan is."""

from __future__ import annotations

from collections.abc import Mapping

from fullsend_otel._apis.base import ModelRequest
from fullsend_otel._core.usage import PlanUse, PlanWindow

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
