"""Budget and usage: pure values and arithmetic, with no I/O, clock or OpenTelemetry."""

VERSION = "0.1.0"
