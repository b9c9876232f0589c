"""The contract that the SDK and the service share. Programs import its names from `kernelserve`."""
