"""What the environment tells of the CI job, and of the person at work."""

from __future__ import annotations

import getpass
import os
import platform

from fullsend_otel._core.text import valid_unicode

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
