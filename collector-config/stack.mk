COLLECTOR := .tools/collector/fullsend-otelcol

.PHONY: collector stack test-stack bench-stack

collector: $(COLLECTOR)

# Compared by content: a fresh checkout makes the manifest newer than any cached binary.
$(COLLECTOR): collector-config/builder-manifest.yaml
	@if ! { test -x $@ && cmp -s $< $(@D)/built-from.yaml; }; then \
		echo "Building the Collector; the first time takes a few minutes." && mkdir -p $(@D) && \
		go run go.opentelemetry.io/collector/cmd/builder@v0.165.0 --config $< && \
		cp $< $(@D)/built-from.yaml; \
	fi
	@touch $@

stack: .venv/.base $(COLLECTOR)
	$(BIN)/python collector-config/local_stack.py

test-stack: .venv/.test $(COLLECTOR)
	$(BIN)/pytest -q -n 3 -m stack tests/stack

bench-stack: .venv/.base $(COLLECTOR)
	PYTHONPATH=tests:collector-config $(BIN)/python -m stack.measure_scale
