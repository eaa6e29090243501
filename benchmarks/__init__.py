"""Speed and memory measurements. `make bench` runs them; docs/performance.md has the results."""

import os

CORES = os.sched_getaffinity(0)  # read before torch is imported
