"""Describe, logsumexp and compare."""
