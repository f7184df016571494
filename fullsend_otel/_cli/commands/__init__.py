"""The subcommands, one in each module. A name that is a Python keyword has a trailing `_`."""
