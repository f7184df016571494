"""Describes runs as OpenTelemetry spans and metrics, and exports them.

It is the only place that knows attribute names and exporters.
"""
