"""The model APIs. Each has one file, which knows its paths, its requests and its replies."""
