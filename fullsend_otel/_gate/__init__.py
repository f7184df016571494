"""Turns a model request into a hold, and its reply into usage. It opens no sockets."""
