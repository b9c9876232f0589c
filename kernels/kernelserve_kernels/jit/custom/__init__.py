"""Callers' own sources: their dialect, and a confined compiler."""
