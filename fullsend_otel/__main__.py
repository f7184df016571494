"""Runs the command as `python -m fullsend_otel`."""

from fullsend_otel._cli import main

main(prog_name="fullsend-otel")
