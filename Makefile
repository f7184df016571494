PYTHON ?= python3
BIN := .venv/bin
PYTEST ?= $(BIN)/pytest
OFFLINE := tests/support/offline.sh
# One package at a time: a parallel build of the Collector can use up a small machine's memory.
export GOFLAGS += -p=1

.PHONY: demo test lint test-agents test-proxy test-frameworks test-postgres test-browser test-traffic test-lowest test-kills \
	bench bench-admission bench-deadlines picture picture-jaeger

# One stamp for each set of extras, so that the demo installs no test tools.
.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.%: pyproject.toml .venv/.base
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

demo: .venv/.base
	@echo "The agent is a stand-in: it calls no model, and its costs are made up."
	$(BIN)/fullsend-otel run --name demo --max-cost-usd 1 --max-iterations 5 --output-dir .demo --no-proxy \
		--validate 'echo "1 test failed"; exit 1' -- $(BIN)/python examples/stand_in_agent.py; \
		test $$? -eq 124  # the status of a run that a limit stopped

test: .venv/.test
	$(PYTEST) -q -n 3

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

.tools/agents/.installed: tests/agent-clis/package.json
	mkdir -p $(@D) && cp $< $(@D)/
	cd $(@D) && npm install --no-package-lock --no-audit --no-fund --loglevel=error
	@touch $@

# Needs npm, tmux, and the right to make a network namespace.
test-agents: .venv/.test .tools/agents/.installed .tools/frameworks/.installed
	$(OFFLINE) $(BIN)/pytest -q -m agents

# The README's picture. It works in an empty /srv of its own, so that the paths in it are short.
picture: .venv/.test .tools/agents/.installed
	$(OFFLINE) sh -c 'mount -t tmpfs tmpfs /srv && cd /srv && \
		PYTHONPATH="$$0/tests" "$$0/$(BIN)/python" "$$0/docs/terminal_picture.py"' "$(CURDIR)"

JAEGER_WITH_PAGE := .tools/jaeger-ui-1.31/bin/jaeger-all-in-one

$(JAEGER_WITH_PAGE):
	micromamba create --quiet --yes --prefix $(abspath $(@D)/..) --channel conda-forge jaeger-all-in-one=1.31

# The picture in docs/guides/tracing.md. Needs chromium.
picture-jaeger: .venv/.test $(JAEGER_WITH_PAGE)
	$(OFFLINE) env PYTHONPATH=tests $(BIN)/python docs/jaeger_picture.py $(JAEGER_WITH_PAGE)

# Needs the right to make a network namespace.
test-proxy: .venv/.test
	$(OFFLINE) $(PYTEST) -q -n 2 -m proxy

# OpenLIT pins older SDKs, so it does not share the frameworks' environment.
.tools/frameworks/.installed: PACKAGES = '.[frameworks]'
.tools/openlit/.installed: PACKAGES = . boto3 google-genai 'openlit>=1.45'
.tools/frameworks/.installed .tools/openlit/.installed: pyproject.toml .venv/.test
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	UV_SYSTEM_CERTS=1 $(BIN)/uv pip install --quiet --python $(@D) --editable $(PACKAGES)
	@touch $@

test-frameworks: .tools/agents/.installed .tools/frameworks/.installed .tools/openlit/.installed
	$(OFFLINE) .tools/frameworks/bin/pytest -q -n 2 -m frameworks tests/frameworks

# Needs PostgreSQL's server programs; it starts a server of its own.
test-postgres: .venv/.test
	$(PYTEST) -q -m postgres

# Replays recorded traffic of real providers, which is not part of this repository.
TRAFFIC ?= ../shared/traffic
test-traffic: .venv/.test
	$(OFFLINE) $(BIN)/python $(TRAFFIC)/replay.py $(TRAFFIC)/exchanges.jsonl.gz --misses

.tools/bin/actionlint:
	GOBIN=$(abspath $(@D)) go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12

# Needs Go, and chromium on PATH or its path in CHROMIUM.
test-browser: .venv/.test .tools/bin/actionlint
	$(BIN)/pytest -q -m browser

# pydantic-ai would pull the floors up, so the tests of Python agents are left out.
test-lowest:
	$(PYTHON) -m venv --clear .tools/lowest
	sed -nE 's/.*"([a-z0-9-]+)(\[binary\])?>=([0-9.]+)".*/\1==\3/p' pyproject.toml > .tools/lowest/floors
	.tools/lowest/bin/pip install --quiet --constraint .tools/lowest/floors -e '.[notify,postgres]' \
		aiohttp boto3 grafana-foundation-sdk==0.0.21 hatchling httpx httpx2 inline-snapshot playwright pytest pytest-timeout pytest-xdist trio trustme
	.tools/lowest/bin/pytest -q -n 3 --ignore tests/instrumentation/test_python_agents.py

test-kills: .venv/.test
	PYTHONPATH=tests $(BIN)/python -m support.kill_runs

# An environment of its own, as logfire pins the SDK. The install is a user's, not an editable one.
.tools/bench/.installed: pyproject.toml $(shell find fullsend_otel -name '*.py')
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet '.[bench]'
	@touch $@

.tools/litellm/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'litellm[proxy]'
	@touch $@

.tools/tensorzero/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet tensorzero==2026.6.0
	@touch $@

bench: .tools/bench/.installed .tools/litellm/.installed .tools/tensorzero/.installed .tools/agents/.installed
	.tools/bench/bin/python benchmarks/wrapper.py $(ONLY)
	$(OFFLINE) env PYTHONPATH=$(CURDIR)/tests $(CURDIR)/.tools/bench/bin/python benchmarks/wire.py $(ONLY)
	PYTHONPATH=tests .tools/bench/bin/python benchmarks/reports.py $(ONLY)
	PYTHONPATH=tests .tools/bench/bin/python benchmarks/service.py

bench-admission bench-deadlines: .tools/bench/.installed
	PYTHONPATH=tests .tools/bench/bin/python benchmarks/$(@:bench-%=%).py

include collector-config/stack.mk
include tests/backends/backends.mk
