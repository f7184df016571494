"""A subcommand for each module, named after it. A trailing `_` keeps a name off a keyword."""
