# Checks against other people's programs, at the releases that people run today.

.PHONY: test-stack-current test-prometheus test-jaeger test-mlflow test-phoenix test-action test-real-model

# The compose file's releases. Prometheus 3.16.0 is v0.316.0 as a Go module.
PROMETHEUS_MODULE := github.com/prometheus/prometheus@v0.316.0
PROMETHEUS := .tools/prometheus-3.16.0/prometheus
ALERTMANAGER_MODULE := github.com/prometheus/alertmanager@v0.35.1
ALERTMANAGER := .tools/alertmanager-0.35.1/alertmanager
JAEGER_MODULE := github.com/jaegertracing/jaeger@v1.76.0
JAEGER := .tools/jaeger-2.13.0/jaeger
ACT ?= $(or $(shell command -v act),.tools/act/bin/act)

# Builds the commands $(2) of the Go module $(1) into $(@D), after the shell command $(3).
# It works in a copy, since `go install` refuses a module that has `replace` lines.
define build_go_module
	go mod download $(1)
	rm -rf $(@D)/source && mkdir -p $(@D)
	cp -R "$$(go list -m -f '{{.Dir}}' $(1))" $(@D)/source && chmod -R u+w $(@D)/source
	cd $(@D)/source && $(or $(3),true) && \
		GOWORK=off go build -trimpath -buildvcs=false -tags remove_all_sd -ldflags '-s -w' \
		$(BUILD_FLAGS) -o ../ $(2)
	rm -rf $(@D)/source
endef

$(PROMETHEUS):
	$(call build_go_module,$(PROMETHEUS_MODULE),./cmd/prometheus ./cmd/promtool)

# The module lacks the built web page that it embeds. The tests use only the API.
$(ALERTMANAGER):
	$(call build_go_module,$(ALERTMANAGER_MODULE),./cmd/alertmanager ./cmd/amtool,\
		mkdir -p ui/app/dist && touch ui/app/dist/index.html)

# Unoptimised, as it is a long build and the test sends few spans.
$(JAEGER): BUILD_FLAGS := -gcflags 'all=-N -l -dwarf=false'
$(JAEGER):
	$(call build_go_module,$(JAEGER_MODULE),./cmd/jaeger)

# `make test-stack` uses whichever Prometheus and Alertmanager are on PATH.
test-stack-current: $(PROMETHEUS) $(ALERTMANAGER)
	PATH="$(abspath $(dir $(PROMETHEUS))):$(abspath $(dir $(ALERTMANAGER))):$$PATH" $(MAKE) test-stack

# Metrics, sent straight to Prometheus's own OTLP receiver, which Debian's release lacks.
test-prometheus: .venv/.test $(PROMETHEUS)
	$(OFFLINE) env PROMETHEUS=$(abspath $(PROMETHEUS)) $(BIN)/pytest -q tests/backends/prometheus_receiver.py

test-jaeger: .venv/.base $(JAEGER)
	$(OFFLINE) $(BIN)/python tests/backends/jaeger_round_trip.py $(BIN)/fullsend-otel $(JAEGER)

mlflow_PACKAGES := mlflow
# Phoenix 20 allows releases of these two that it cannot import.
phoenix_PACKAGES := arize-phoenix 'opentelemetry-instrumentation>=0.50b0' 'opentelemetry-sdk<1.46'

.tools/mlflow/.installed .tools/phoenix/.installed: .tools/%/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $($*_PACKAGES)
	@touch $@

test-mlflow test-phoenix: test-%: .venv/.base .tools/%/.installed
	$(OFFLINE) .tools/$*/bin/python tests/backends/$*_round_trip.py $(BIN)/fullsend-otel

.tools/act/bin/act:
	micromamba create --quiet --yes --prefix $(abspath .tools/act) --channel conda-forge act

# The action installs from these, as the test gives it no network.
.tools/wheels/.built: pyproject.toml .venv/.base
	$(BIN)/pip wheel --quiet --disable-pip-version-check --wheel-dir $(@D) hatchling .
	@touch $@

test-action: .venv/.test .tools/wheels/.built $(ACT)
	$(OFFLINE) env ACT=$(abspath $(ACT)) $(BIN)/pytest -q tests/backends/action_jobs.py

LLAMA := .tools/llama/bin/llama-server
SMALL_MODEL := .tools/smol/smol.gguf

$(LLAMA):
	micromamba create --quiet --yes --prefix $(abspath .tools/llama) --channel conda-forge 'llama.cpp=*=cpu*'

$(SMALL_MODEL):
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet gguf huggingface_hub ml_dtypes numpy safetensors
	$(@D)/bin/python tests/backends/to_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct $@

test-real-model: .venv/.test $(LLAMA) $(SMALL_MODEL)
	$(OFFLINE) env LLAMA=$(abspath $(LLAMA)) MODEL=$(abspath $(SMALL_MODEL)) \
		$(BIN)/pytest -q -s tests/backends/real_model.py
