"""Operations, plans, kernel sources, compilers, the cache and devices. Internal to kernelserve."""
