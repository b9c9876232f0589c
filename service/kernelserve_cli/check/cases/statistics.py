"""Describe, logsumexp and compare."""

from kernelserve_cli.check.case import Case

cases: list[Case] = []
