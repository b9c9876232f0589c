"""Quantization."""

from kernelserve_cli.check.case import Case

cases: list[Case] = []
