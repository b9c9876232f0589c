"""Transports for plain http://, which send from the caller's memory and read into it."""
