"""Each element type, through each operation."""

from kernelserve_cli.check.case import Case

cases: list[Case] = []
