"""Reward against training time."""

from matplotlib.figure import Figure

COLOURS = {"TRL": "#c2571a", "ours": "#2563c9"}


def plot(results, targets, path):
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (task, target) in zip(figure.subplots(1, len(targets)), targets.items(), strict=True):
        for side, colour in COLOURS.items():
            for seed, run in enumerate(results[f"{task}, {side}"]):
                points = [[point[name] for point in run["curve"]] for name in ("seconds", "gain")]
                axes.plot(*points, ".-", color=colour, linewidth=1, label=None if seed else side)
        axes.axhline(target, color="grey", linestyle="--", linewidth=1, label="target")
        axes.set(title=task, xlabel="seconds of training", ylabel="gain on held-out seeds")
        axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
