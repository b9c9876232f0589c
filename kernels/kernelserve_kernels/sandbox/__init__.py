"""Worker processes, in which callers' kernels run. A fault or a timeout ends only the worker."""
