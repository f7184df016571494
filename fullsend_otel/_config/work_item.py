"""Finds the issue or pull request that a run is for, in the variables that CI sets."""

import os
import re

from fullsend_otel._core.text import valid_unicode


def work_item_from_environment() -> str:
    """Return the first issue or pull request that CI names, in upstream's order, or "unknown"."""
    named = _variable("REPO_FULL_NAME")
    project = _variable("GITHUB_REPOSITORY") or _variable("CI_PROJECT_PATH")

    def number_in(repository: str, name: str) -> str:
        number = _variable(name)
        return f"{repository}#{number}" if repository and number else ""

    return (
        _variable("ISSUE_KEY")
        or number_in(named, "ISSUE_NUMBER")
        or _variable("GITHUB_ISSUE_URL")
        or number_in(project, "ISSUE_NUMBER")
        or _variable("ISSUE_NUMBER")
        or number_in(named, "PR_NUMBER")
        or _variable("GITHUB_PR_URL")
        or number_in(project, "PR_NUMBER")
        or _variable("PR_NUMBER")
        or _variable("ORIGINATING_URL")
        or _variable("GITLAB_ISSUE_URL")
        or "unknown"
    )


def _variable(name: str) -> str:
    value = valid_unicode(os.environ.get(name, "").strip())
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", value)  # A URL may hold credentials.
