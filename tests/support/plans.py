"""The headers with which providers answer a subscription's requests."""

RESETS_AT, RESETS = "4102444800", "2100-01-01 00:00 UTC"


def claude_headers(share, window="5h", **more):
    fields = {"status": "allowed", "representative-claim": "five_hour", "reset": RESETS_AT}
    for each in ("5h", "7d"):
        fields[f"{each}-utilization"] = str(share if each == window else 0.01)
        fields[f"{each}-reset"] = RESETS_AT
    return {f"anthropic-ratelimit-unified-{key}": value for key, value in (fields | more).items()}


def chatgpt_headers(percent, credits=False):
    return {
        "x-codex-primary-used-percent": str(percent),
        "x-codex-primary-window-minutes": "300",
        "x-codex-primary-reset-at": RESETS_AT,
        "x-codex-secondary-used-percent": "0",
        "x-codex-secondary-window-minutes": "0",
        "x-codex-credits-has-credits": str(credits),
        "x-codex-credits-unlimited": "False",
    }
