"""How `critic_small` compares with the others over the whole race."""

import math
from collections import defaultdict
from statistics import geometric_mean

CRITIC = "critic_small"
RIVALS = ("rl_small", "TRL DDPO", "Flow-Factory NFT")
HEADINGS = ["`critic_small` against", "Tasks compared", "Times fewer scores", "Times fewer passes"]


def arrivals(standings):
    """For each contender, its runs that arrived and all of its runs."""
    epochs = defaultdict(list)
    for standing in standings:
        epochs[standing.entry.contender] += standing.epochs
    return {contender: (sum(map(math.isfinite, own)), len(own)) for contender, own in epochs.items()}


def comparisons(standings):
    """A row for each rival, with geometric means over the tasks that the critic's median run reaches.

    Where the rival ran out of time, what it had spent by then counts. Where it spoilt its pictures, the task does not.
    """
    reached = {own.heat: own for own in standings if own.entry.contender == CRITIC and own.has_arrived}
    for rival in RIVALS:
        theirs = [own for own in standings if own.entry.contender == rival and own.heat in reached]
        compared = [own for own in theirs if not own.is_spoilt]
        if not compared:
            continue
        bound = "" if all(own.has_arrived for own in compared) else "over "
        ratios = [
            geometric_mean(own.cost(name) / reached[own.heat].cost(name) for own in compared)
            for name in ("queries", "passes")
        ]
        yield [rival, str(len(compared)), *(f"{bound}{ratio:.2g}" for ratio in ratios)]
