"""What an epoch of a contender costs. Nothing else may run meanwhile."""

import json
import os
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.race.contenders import CONTENDERS
from benchmarks.race.course import COUNTS
from benchmarks.race.environments import Worker
from benchmarks.race.results import path_of

REPEATS = 2  # the first also warms up
COSTS = ("seconds", *COUNTS)


def pace(entry, epochs):
    """Each of `COSTS` for one epoch, over the first `epochs` of a run on all cores, and that run's peak memory."""
    path = path_of(entry, ".pace")
    if not path.exists():
        # As the command line does, for every contender alike.
        with patch.dict(os.environ, OMP_PROC_BIND="spread", OMP_PLACES="cores"):
            worker = Worker(CONTENDERS[entry.contender].environment)
        replies = []
        for _ in range(REPEATS):
            with TemporaryDirectory() as folder:
                replies.append(worker.ask(job=entry.job(folder), epochs=epochs))
        worker.close()
        costs = {name: min(reply[name] for reply in replies) / epochs for name in COSTS}
        path.write_text(json.dumps(costs | {"memory": replies[0]["memory"]}))
    return json.loads(path.read_text())
