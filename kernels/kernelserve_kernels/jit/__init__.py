"""From a kernel's name and parameters to its binary: source text, compilers and caches."""
