.PHONY: test-browser

.tools/bin/actionlint:
	GOBIN=$(abspath $(@D)) go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12

# Needs Go, and chromium on PATH or its path in CHROMIUM.
test-browser: .venv/.test .tools/bin/actionlint
	$(BIN)/pytest -q -m browser
