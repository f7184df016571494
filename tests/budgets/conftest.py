"""A test that takes `store` runs on SQLite and on PostgreSQL."""

from pathlib import Path

import pytest

from support.postgres import Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def store(request, monkeypatch):
    if request.param == "sqlite":
        return ""
    url = request.getfixturevalue("postgres").new_database()
    monkeypatch.setenv("FULLSEND_OTEL_STORE", url)
    return url


@pytest.fixture(autouse=True)
def budgets_file(isolated, monkeypatch):
    monkeypatch.setenv("FULLSEND_OTEL_BUDGETS", str(Path("budgets.yaml").absolute()))
