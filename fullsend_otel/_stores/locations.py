"""The default folders for this user's state and runs."""

import os
from pathlib import Path


def state_dir() -> Path:
    """Return this user's state directory for fullsend-otel, which may not exist yet."""
    import platformdirs

    return platformdirs.user_state_path("fullsend-otel", appauthor=False)


def default_output_dir() -> Path:
    """Return the folder for run directories: `FULLSEND_OTEL_DIR`, or else the state's `runs`.

    It is not the current directory, as that is the repository which the agent is editing.
    """
    return Path(os.path.expanduser(os.environ.get("FULLSEND_OTEL_DIR") or state_dir() / "runs"))
