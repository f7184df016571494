"""What the environment tells of the CI job, its issue or pull request, and the person at work."""

from __future__ import annotations

import getpass
import os
import platform
import re

from fullsend_otel._core.text import valid_unicode

# --------------------------------------------------------------------------------------------------
# What the environment tells of the CI job, and of the person at work.

_GITHUB = "GITHUB_SERVER_URL", "GITHUB_REPOSITORY", "GITHUB_RUN_ID"
# GitLab, Buildkite, CircleCI and Jenkins.
_JOB_URLS = "CI_JOB_URL", "BUILDKITE_BUILD_URL", "CIRCLE_BUILD_URL", "BUILD_URL"
_ACTORS = "GITHUB_TRIGGERING_ACTOR", "GITHUB_ACTOR", "GITLAB_USER_LOGIN"


def job_url() -> str:
    """Return the URL of the CI job, or "" if there is none or it may hold a password."""
    server, repository, run = map(os.getenv, _GITHUB)
    if server and repository and run:
        url = f"{server}/{repository}/actions/runs/{run}"
    else:
        url = _first(_JOB_URLS)
    return "" if "@" in url else valid_unicode(url)  # It could hold a password.


def host() -> str:
    """Return this machine's name."""
    return valid_unicode(platform.node())


def person() -> str:
    """Return whoever started the CI job, or else the user of this machine as user@host."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = f"uid {os.getuid()}"
    return valid_unicode(_first(_ACTORS) or f"{user}@{host()}")


def _first(variables: tuple[str, ...]) -> str:
    return next(filter(None, map(os.getenv, variables)), "")


# --------------------------------------------------------------------------------------------------
# Finds the issue or pull request that a run is for, in the variables that CI sets.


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
