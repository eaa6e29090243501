"""One contender's result on one task, over several seeds."""

import math
from dataclasses import dataclass
from statistics import median_low

from benchmarks.race.contenders import CONTENDERS, Entry
from benchmarks.race.course import arrival, best_progress, is_spoilt
from benchmarks.race.timing import pace

SECONDS_TIMED = 5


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
    def least_epochs(self):
        """The median seed's epochs or, if it has not arrived, a lower bound. A spoilt run is taken never to arrive."""
        ends = [math.inf if is_spoilt(curve[-1]) else curve[-1]["epochs"] for curve in self.curves]
        return median_low(end if math.isinf(epochs) else epochs for epochs, end in zip(self.epochs, ends, strict=True))

    @property
    def pace(self):
        """A peer's epochs all cost the same. Ours do not, so a whole run is timed."""
        last = self.curves[self.middle][-1]
        epochs = last["epochs"] * SECONDS_TIMED / last["seconds"]
        if CONTENDERS[self.entry.contender].environment == "ours":
            epochs = min(self.epochs[self.middle], last["epochs"])
        return pace(self.entry, math.ceil(epochs))

    @property
    def recognised(self):
        """How often the median seed's pictures show the prompted item, at its start and at its arrival or end."""
        curve = self.curves[self.middle]
        return curve[0]["recognised"], (arrival(curve) or curve[-1])["recognised"]

    def outcome(self):
        arrived = f"{sum(map(math.isfinite, self.epochs))} of {len(self.epochs)}"
        if self.has_arrived:
            return f"**{arrived}**"
        ending = "spoilt" if math.isinf(self.least_epochs) else "out of time"
        return f"{arrived}; {ending} at {best_progress(self.curves[self.middle]):.0%}"

    def cost(self, name):
        if name == "passes":
            return self.cost("forward") + self.cost("backward")
        return self.least_epochs * self.pace[name]
