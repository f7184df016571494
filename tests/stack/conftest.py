import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "collector-config"))


@pytest.fixture
def stack(tmp_path):
    """A freshly started stack with the shipped configs, but for shorter waits."""
    from stack.watched import WatchedStack

    with WatchedStack(tmp_path / "stack").hurried() as running:
        yield running
