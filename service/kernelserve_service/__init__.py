"""The kernelserve service. `embedded` runs a private one; `kernelserve serve` runs a shared one."""

from kernelserve_service.embedding import embedded

__all__ = ["embedded"]
