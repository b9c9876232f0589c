"""The kernelserve SDK."""

from kernelserve._printing import format_array

__all__ = ["format_array"]
