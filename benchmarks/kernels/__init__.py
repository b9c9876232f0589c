"""Our kernels beside a plain copy and the peers: `python -m benchmarks.kernels --help`."""

import os

# Set before torch loads. Its spinning threads would take cores from whoever is timed next, and
# cost torch itself a whole time slice whenever two of them land on one core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
