"""Reads and writes what is stored locally: run directories and small SQLite databases."""
