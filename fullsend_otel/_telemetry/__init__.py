"""The only place that knows attribute names and exporters."""
