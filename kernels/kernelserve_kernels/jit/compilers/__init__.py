"""Compilers turn a kernel's source into a binary. None of them needs a device."""
