"""What a reader comes to ask of a run: how it ended, whether it is better, and which step they get.

The terminal's summary, the report and the model card all say it in these sentences.
"""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from diffusion_rl.config.public import shareable
from diffusion_rl.critic.standing import trend
from diffusion_rl.critic.store import RATINGS, Store
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.best import Gain, Row, gain_of, harm_in, judge
from diffusion_rl.runs.checkpoints import Checkpoints
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.history import History, named_gains

_STANDARD_ERRORS = 2
_CLEAR_CHANGE_OF_LOSS = 0.01
_LEAST_CLOSED = 0.25


class Answer(NamedTuple):
    kind: Literal["better", "worse", "unclear", "unmeasured", "plain", "trouble"]
    text: str


def answers(stages: Sequence[History]) -> list[Answer]:
    """Those of a whole run, from its stages that have started."""
    if not stages:
        return [Answer("plain", "No stage has started training.")]
    last = stages[-1]
    return [_state(last), _outcome(last), *_export(last)]


def answers_of_stage(run: History) -> list[Answer]:
    return [_outcome(run), *_export(run)]


def _shared(text: str) -> str:
    """A report may be passed on, so it has no absolute path or URL."""
    return " ".join(map(shareable, text.split()))


def _state(run: History) -> Answer:
    folder, step = run.folder, run.last_row["step"]
    whole = folder.whole_run
    names = [stage.path.name for stage in whole.stages()]
    subject = "The run"
    if whole is not folder:
        subject = f"Stage {names.index(folder.path.resolve().name) + 1} of {len(names)}, {folder.path.resolve().name},"
    total = run.notes.get("total")
    progress = f"update {step} of {total}" if total else f"update {step}"
    go_on = f"`{_shared(folder.resume_command)}`"
    status = folder.status()
    if status == "running":
        now = datetime.now().astimezone().strftime("%H:%M %Z on %d %B")
        return Answer(
            "plain", f"{subject} was running at {now}, at {progress}. If it has been killed, go on with {go_on}."
        )
    if status == "finished":
        if names and names[-1] != folder.path.resolve().name:
            return Answer("trouble", f"{subject} has finished, and the next has not started. Go on with {go_on}.")
        return Answer("plain", f"The run finished after {step} updates{' of its last stage' if names else ''}.")
    ending = "was killed" if run.notes.get("status") == "running" else {"stopped": "was stopped"}.get(status, "failed")
    cause = f": {_shared(run.notes['cause'])}" if status == "failed" and run.notes.get("cause") else ""
    text = f"{subject} {ending} at {progress}{cause}."
    kept = Checkpoints(folder.checkpoints).steps()
    if "nothing was exported" not in cause:
        text += f" Step {kept[-1]} is kept; go on with {go_on}." if kept else f" No step is kept; {go_on} starts again."
    return Answer("trouble", text)


def _outcome(run: History) -> Answer:
    if liked := _liked_share(run.folder):
        return liked
    return outcome_of(run.looks, run.shown_step() or 0, run.reward_names())


def _liked_share(folder: RunFolder) -> Answer | None:
    try:
        shares = trend(Store(folder.path / RATINGS).rounds)
    except InputError:  # which resuming explains
        return None
    if shares is None:
        return None
    if shares.is_rising:
        return Answer("better", f"The steered pictures are better: the liked share was {shares}.")
    return Answer("unclear", f"There is no clear change in the liked share: it was {shares}.")


def outcome_of(looks: Mapping[int, Row], step: int, rewards: Sequence[str]) -> Answer:
    """Whether the model of `step` is better than the one that the trainer started with."""
    look = looks.get(step, {}) if step else {}
    if gain := gain_of(look):
        return _reward_outcome(gain, step, " + ".join(rewards) or "its reward", harm_in(look))
    if (closed := look.get("watch/subject_closed")) is not None:
        figures = f"its prompt has closed {closed:.0%} of its distance to the training pictures by step {step}"
        if (kept := look.get("watch/others_kept")) is not None:
            figures += f", and other prompts keep {kept:.0%} of theirs or more"
        if closed >= _LEAST_CLOSED:
            return Answer("better", f"The model is better at the subject: {figures}.")
        return Answer("unclear", f"There is no clear change in the subject's colours and layout: {figures}.")
    before, after = looks.get(0, {}).get("validation/loss"), look.get("validation/loss")
    if before and after:
        change = after / before - 1
        figures = f"its validation loss has changed by {change:+.1%} at step {step}"
        if abs(change) < _CLEAR_CHANGE_OF_LOSS:
            return Answer("unclear", f"There is no clear change on held-out pictures: {figures}.")
        kind: Literal["better", "worse"] = "better" if change < 0 else "worse"
        return Answer(kind, f"The model is {kind} on held-out pictures: {figures}.")
    return Answer("unmeasured", "No figure says whether the model is better, so judge by its pictures.")


def _reward_outcome(gain: Gain, step: int, name: str, fault: str | None) -> Answer:
    figures = (
        f"Reward on held-out seeds: {gain.reward - gain.gain:.4f} before, {gain.reward:.4f} after step {step} "
        f"(gain {gain.gain:+.4f}, standard error {gain.stderr:.4f})."
    )
    if gain.gain < -_STANDARD_ERRORS * gain.stderr:
        return Answer("worse", f"The model is worse at {name}. {figures}")
    if fault:
        return Answer("worse", f"The model is worse, whatever {name} says, because it {fault}. {figures}")
    if gain.gain > _STANDARD_ERRORS * gain.stderr:
        return Answer("better", f"The model is better at {name}. {figures}")
    return Answer("unclear", f"There is no clear change in {name}. {figures}")


def _export(run: History) -> list[Answer]:
    step = run.exported_step
    if step is None:
        return []
    place = f"`{_shared(str(run.folder.export))}`"
    if run.folder.status() != "finished":
        return [Answer("plain", f"{place} still holds step {step}, from when the run finished before.")]
    return [Answer("plain", f"The export in {place} is step {step}. {why_exported(run.rows, step)}".strip())]


def why_exported(rows: list[Row], step: int) -> str:
    """Nothing, for a step that was chosen by hand."""
    verdicts = judge(rows)
    last = max((row["step"] for row in rows), default=None)
    own = verdicts.get(step)
    is_sound = own is not None and own.fault is None
    if step == last:
        is_watched = any(row["step"] == step and "watch/drift" in row for row in rows)
        return "It is the last step" + (", and the watch found no collapse in it." if is_sound and is_watched else ".")
    highest = max((verdict.score for verdict in verdicts.values() if verdict.fault is None), default=math.inf)
    if own and is_sound and own.score + own.stderr >= highest:
        return f"Of the sound steps up to {last}, it has the best held-out score, or is within its error of that."
    return ""


def comparison(runs: Mapping[str, History]) -> list[Answer]:
    """Which run is better, by each reward that all of them have measured."""
    gains = {name: reward_gains(run) for name, run in runs.items()}
    shared = [reward for reward in next(iter(gains.values())) if all(reward in own for own in gains.values())]
    histories = list(runs.values())
    watched = {tuple(row["prompt"] for row in run.prompt_looks.get(0, {}).get("prompts", [])) for run in histories}
    have_same_seeds = len({run.config.get("seed") for run in histories}) == 1
    have_same_start = len({str(run.config.get("load")) for run in histories}) == 1
    if not shared or len(watched) > 1 or not (have_same_seeds or have_same_start):
        return [_by_validation(runs) or Answer("unmeasured", "These runs share no figure, so judge by their pictures.")]
    # On the same seeds the rewards themselves can be compared, even if one run went on from another.
    field = "reward" if have_same_seeds else "gain"
    entries = dict(zip(histories[0].reward_names(), histories[0].setting("trainer", "rewards") or [], strict=False))
    winners = []
    for reward in shared:
        wants_more = entries.get(reward, {}).get("weight", 1) > 0
        winners.append(_winner(reward, {name: own[reward] for name, own in gains.items()}, field, wants_more))
    return winners


def reward_gains(run: History) -> dict[str, Gain]:
    """By name, and with no weight. A run with one reward records only its weighted sum."""
    look, rewards = run.shown_look(), run.setting("trainer", "rewards") or []
    total = gain_of(look)
    if len(rewards) != 1 or not total or not (weight := rewards[0].get("weight", 1.0)):
        return named_gains(look)
    own = Gain(total.reward / weight, total.gain / weight, total.stderr / abs(weight))
    return {run.reward_names()[0]: own} | named_gains(look)


def _winner(reward: str, gains: dict[str, Gain], field: str, wants_more: bool) -> Answer:
    first, second, *_ = sorted(gains, key=lambda name: getattr(gains[name], field), reverse=wants_more)
    best, next_best = (getattr(gains[name], field) for name in (first, second))
    stderr = math.hypot(gains[first].stderr, gains[second].stderr)
    figures = f"a held-out {field} of {best:.4g} against {next_best:.4g}, with a standard error of {stderr:.2g}"
    if abs(best - next_best) > _STANDARD_ERRORS * stderr:
        return Answer("better", f"{first} is better than {second} at {reward}: {figures}.")
    return Answer("unclear", f"At {reward}, {first} and {second} are too close to call: {figures}.")


def _by_validation(runs: Mapping[str, History]) -> Answer | None:
    losses = {name: run.shown_look().get("validation/loss", math.nan) or math.nan for name, run in runs.items()}
    settings = {str([run.config.get(name) for name in ("seed", "data", "scheduler")]) for run in runs.values()}
    if len(settings) > 1 or any(map(math.isnan, losses.values())):
        return None
    first, second, *_ = sorted(losses, key=losses.__getitem__)
    figures = f"a validation loss of {losses[first]:.4g} against {losses[second]:.4g}"
    if losses[second] / losses[first] - 1 < _CLEAR_CHANGE_OF_LOSS:
        return Answer("unclear", f"{first} and {second} are too close to call: {figures}.")
    return Answer("better", f"{first} is better than {second} on held-out pictures: {figures}.")
