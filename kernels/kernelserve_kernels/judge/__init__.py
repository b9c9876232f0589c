"""Running callers' own kernels, and judging them by built-in ones."""
