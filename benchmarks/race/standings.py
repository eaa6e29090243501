"""One contender's result on one task, over several seeds."""

import math
from dataclasses import dataclass
from statistics import median_low

from benchmarks.race.contenders import Entry
from benchmarks.race.course import COUNTS, arrival, best_progress, is_spoilt


@dataclass(frozen=True)
class Standing:
    entries: list[Entry]
    curves: list[list[dict]]

    @property
    def entry(self):
        return self.entries[0]

    @property
    def heat(self):
        return self.entry.model, self.entry.task

    @property
    def epochs(self):
        """Each seed's epochs to the goal, which are infinite if it did not arrive."""
        return [point["epochs"] if (point := arrival(curve)) else math.inf for curve in self.curves]

    @property
    def middle(self):
        """The index of the median seed. Those that did not arrive rank by how far they came."""
        ranks = [(epochs, -best_progress(curve)) for epochs, curve in zip(self.epochs, self.curves, strict=True)]
        return ranks.index(median_low(ranks))

    @property
    def has_arrived(self):
        return math.isfinite(self.epochs[self.middle])

    @property
    def is_spoilt(self):
        return math.isinf(self._least("epochs"))

    def _least(self, name):
        """A lower bound on the median seed's cost. A spoilt run is taken never to arrive."""
        ends = [arrival(curve) or (None if is_spoilt(curve[-1]) else curve[-1]) for curve in self.curves]
        return median_low(end[name] if end else math.inf for end in ends)

    @property
    def whole_epochs(self):
        return math.ceil(self.epochs[self.middle])

    @property
    def pace(self):
        """The counts for each epoch of a median run that arrives."""
        point = arrival(self.curves[self.middle])
        return {name: point[name] / point["epochs"] for name in COUNTS}

    @property
    def recognised(self):
        """How often the median seed's pictures show the prompted item, at its start and at its arrival or end."""
        curve = self.curves[self.middle]
        return curve[0]["recognised"], (arrival(curve) or curve[-1])["recognised"]

    def outcome(self):
        arrived = f"{sum(map(math.isfinite, self.epochs))} of {len(self.epochs)}"
        if self.has_arrived:
            return f"**{arrived}**"
        ending = "spoilt" if self.is_spoilt else "out of time"
        return f"{arrived}; {ending} at {best_progress(self.curves[self.middle]):z.0%}"

    def cost(self, name):
        if name == "passes":
            return self.cost("forward") + self.cost("backward")
        if self.has_arrived:
            return self.whole_epochs * self.pace[name]
        return self._least(name)
