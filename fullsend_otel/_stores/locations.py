import os
from pathlib import Path


def state_dir() -> Path:
    import platformdirs

    return platformdirs.user_state_path("fullsend-otel", appauthor=False)


def default_output_dir() -> Path:
    """Not the current directory: that is the repository which the agent is editing."""
    return Path(os.path.expanduser(os.environ.get("FULLSEND_OTEL_DIR") or state_dir() / "runs"))
