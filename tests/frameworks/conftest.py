import pytest


@pytest.fixture(autouse=True)
def nothing_is_fetched(isolated, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
