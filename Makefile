PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-agents test-postgres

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
	$(BIN)/fullsend-otel run --name demo --max-cost-usd 1 --max-iterations 5 --output-dir .demo \
		--validate 'echo "1 test failed"; exit 1' -- $(BIN)/python examples/stand_in_agent.py; \
		test $$? -eq 124  # the status of a run that a limit stopped

test: .venv/.test
	$(BIN)/pytest -q -n 3

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.tools/agents/.installed: tests/agent-clis/package.json
	mkdir -p $(@D) && cp $< $(@D)/
	cd $(@D) && npm install --no-package-lock --no-audit --no-fund --loglevel=error
	@touch $@

# Needs npm, and the right to make a network namespace.
test-agents: .venv/.test .tools/agents/.installed
	unshare --net --map-root-user sh -c 'ip link set lo up && $(BIN)/pytest -q -m agents'

# Needs PostgreSQL's server programs; it starts a server of its own.
test-postgres: .venv/.test
	$(BIN)/pytest -q -m postgres
