"""Reads run directories, and never writes to them."""
