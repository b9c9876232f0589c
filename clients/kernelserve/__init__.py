"""The kernelserve SDK."""
