"""Several devices at once, each served by a process of its own: a replica."""

from kernelserve_cli.replicas.devices import device_names, names_all, names_several

__all__ = ["device_names", "names_all", "names_several"]
