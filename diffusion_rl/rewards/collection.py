"""A list of rewards, checked and scored together."""

import os
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from traceback import extract_tb
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from diffusion_rl.config.rewards import RatingsConfig, RewardConfig
from diffusion_rl.errors import InputError, RewardError, is_out_of_memory
from diffusion_rl.functional.critic import centred_by_group
from diffusion_rl.io.images import Size
from diffusion_rl.io.threads import DaemonPool
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.rewards.alignment import alignment_reward
from diffusion_rl.rewards.base import CustomReward, Reward
from diffusion_rl.rewards.classifier import Classifier
from diffusion_rl.rewards.clip import Aesthetic, ClipScore, HumanPreferenceScore, PickScore
from diffusion_rl.rewards.jpeg import JpegSize
from diffusion_rl.rewards.judge import Judge, Ocr
from diffusion_rl.rewards.remote import HttpReward
from diffusion_rl.rewards.showcase import Showcase
from diffusion_rl.rewards.similarity import Similarity

_BUILT_IN: dict[str, Callable[[Any], Reward]] = {
    "jpeg_compressibility": JpegSize,
    "jpeg_incompressibility": JpegSize,
    "aesthetic": Aesthetic,
    "clip_score": ClipScore,
    "pickscore": PickScore,
    "hpsv2": HumanPreferenceScore,
    "classifier": Classifier,
    "caption_bertscore": alignment_reward,
    "judge": Judge,
    "ocr": Ocr,
    "http": HttpReward,
    "similarity": Similarity,
}
_BATCHES_AHEAD = 4
_SECONDS_TO_FINISH = 1


class Rewards:
    """With `may_skip`, a reward may answer None for a picture, whose score is then NaN.

    Unless they are the `whole_aim` of a run, their sum says nothing of how good its steps are.
    """

    def __init__(
        self, configs: Sequence[RewardConfig], device: torch.device, may_skip: bool = False, whole_aim: bool = True
    ) -> None:
        self.are_whole_aim = whole_aim and bool(configs)
        self.normalized: bool | Literal["group"] = False
        """As `trainer.normalize_rewards`."""
        self.may_skip = may_skip
        self.configs = configs
        self.device = device
        self.names = [config.label for config in configs]
        self.weights = torch.tensor([config.weight for config in configs], dtype=torch.float64)
        self.rewards = [_load(config, device) for config in configs]
        self._move_offloaded(torch.device("cpu"))
        # A new thread starts on GPU 0, whichever one its process uses.
        choose_gpu = partial(torch.cuda.set_device, device) if device.type == "cuda" else None
        self._pool = DaemonPool(1, choose_gpu)

    @property
    def are_normalized(self) -> bool:
        return bool(self.normalized) and len(self.names) > 1

    def normalized_weights(self, start: Tensor, prompts: Sequence[str]) -> Tensor:
        """[rewards]: their weights in the sum that is trained, given the starting model's scores [N, rewards]."""
        spread = start.std(0)
        if self.normalized == "group" and len(set(prompts)) < len(prompts):
            numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(prompts))}
            spread = centred_by_group(start, torch.tensor([numbers[prompt] for prompt in prompts])).std(0)
        # A reward that all of the starting pictures share, such as a rare yes, has no spread to go by.
        return self.weights / torch.where(spread > 0, spread, 1.0)

    def movable(self) -> list[str]:
        """The names of the user's own rewards that can be taken off the GPU."""
        named = zip(self.names, self.rewards, strict=True)
        return [name for name, reward in named if isinstance(reward, CustomReward) and reward.move]

    def _move_offloaded(self, device: torch.device) -> None:
        for config, reward in zip(self.configs, self.rewards, strict=True):
            if config.is_offloaded:
                reward.to(device)

    def check_prompts(self, prompts: Sequence[str]) -> None:
        """Refuse, before any training, a prompt that a reward could not score."""
        for name, reward in zip(self.names, self.rewards, strict=True):
            with _named_input_errors(name):
                for prompt in prompts:
                    reward.check_prompt(prompt)

    def try_out(self, size: Size, prompt: str) -> None:
        """Score one image, so that a reward that cannot work fails before any training."""
        self.check_prompts([prompt])
        with self.scoring(Processes()) as scoring:
            scoring.submit(_test_image(size), [prompt])
            scoring.gather()

    def require_gradients(self, size: Size, prompt: str) -> None:
        """Refuse, by name, a reward whose score is not on its image's graph."""
        image = _test_image(size).to(self.device).requires_grad_()
        for name, reward in zip(self.names, self.rewards, strict=True):
            if not reward.differentiable:
                raise InputError(
                    f"the reward {name} has no gradient. If it is made of torch operations, mark it with "
                    "@diffusion_rl.reward(differentiable=True); otherwise train on it with ddpo"
                )
            with _named_failures(name):
                score = reward.with_gradient(image, [prompt])
            _check_kind(name, score)
            with _named_failures(name):
                is_on_graph = isinstance(score, Tensor) and score.requires_grad
                has_gradient = is_on_graph and torch.autograd.grad(score.sum(), image, allow_unused=True)[0] is not None
            if not has_gradient:
                raise InputError(
                    f"the reward {name} is marked differentiable, but its score has no gradient with respect to "
                    "the images; look for detach(), no_grad(), numpy() or float()"
                )
            _checked(name, score, image)

    @contextmanager
    def scoring(self, processes: Processes, showcase: Showcase | None = None) -> Iterator["Scoring"]:
        self._move_offloaded(self.device)
        scoring = Scoring(self, self._pool, processes, showcase)
        try:
            yield scoring
        finally:
            scoring.cancel()
            self._move_offloaded(torch.device("cpu"))

    @torch.no_grad()
    def score(self, images: Tensor, prompts: list[str]) -> Tensor:
        """[B, rewards] in float64, for images on the CPU."""
        columns = torch.empty(len(images), len(self.names), dtype=torch.float64)
        for index, (name, reward) in enumerate(zip(self.names, self.rewards, strict=True)):
            with _named_failures(name):
                result = reward(images, prompts)
            _check_kind(name, result)
            with _named_failures(name):
                skipped = self._skipped(result, prompts)
                if skipped:
                    result = [0.0 if score is None else score for score in result]
                scores = torch.as_tensor(result.cpu() if isinstance(result, Tensor) else result, dtype=torch.float64)
            columns[:, index] = _checked(name, scores, images)
            columns[skipped, index] = torch.nan
        return columns

    def _skipped(self, result: Any, prompts: list[str]) -> list[int]:
        advice = "it must give every image a number, so give 0 where it does not apply"
        if result is None:
            raise ValueError(f"it returned None; {advice}")
        rows = [row for row, score in enumerate(result) if score is None] if isinstance(result, list | tuple) else []
        if rows and not self.may_skip:
            raise ValueError(f'it returned None for the prompt "{prompts[rows[0]]:.80}"; {advice}')
        return rows

    def with_gradient(self, images: Tensor, prompts: list[str], recompute: bool = False) -> Tensor:
        """[B, rewards] on the images' graph. `recompute` keeps no activations until the backward pass."""
        columns = []
        for name, reward in zip(self.names, self.rewards, strict=True):
            with _named_failures(name):
                if recompute:
                    scores = checkpoint(reward.with_gradient, images, prompts, use_reentrant=False)
                else:
                    scores = reward.with_gradient(images, prompts)
            columns.append(_checked(name, scores.to(images), images))
        return torch.stack(columns, dim=1)


class Scoring:
    """Scores batches in the background while the caller draws the next."""

    def __init__(self, rewards: Rewards, pool: DaemonPool, processes: Processes, showcase: Showcase | None) -> None:
        self.showcase = showcase
        self.rewards = rewards
        self.pool = pool
        self.processes = processes
        self.pending: list[Future[Tensor]] = []

    @property
    def failed(self) -> bool:
        return any(future.done() and future.exception() for future in self.pending)

    def submit(self, images: Tensor, prompts: list[str]) -> None:
        if len(self.pending) >= _BATCHES_AHEAD:  # images must not pile up behind a slow reward
            self.pending[-_BATCHES_AHEAD].exception()
        if not self.failed:
            self.pending.append(self.pool.submit(self._score, images.cpu(), prompts))

    def _score(self, images: Tensor, prompts: list[str]) -> Tensor:
        scores = self.rewards.score(images, prompts)
        if self.showcase:
            self.showcase.add(images, prompts, scores @ self.rewards.weights)
        return scores

    def gather(self) -> Tensor:
        """[N, rewards] from all processes, in rank order."""
        parts = [torch.empty(0, len(self.rewards.names), dtype=torch.float64)]
        parts += [future.result() for future in self.pending]
        return self.processes.gather(torch.cat(parts))

    def cancel(self) -> None:
        for future in self.pending:
            future.cancel()
        # A thread that is inside torch when Python exits can abort the process.
        wait([future for future in self.pending if future.running()], _SECONDS_TO_FINISH)


def _load(config: RewardConfig, device: torch.device) -> Reward:
    with _named_input_errors(config.label):
        if isinstance(config, RatingsConfig):
            raise InputError("only the critic trainer asks a person; choose another reward")
        reward = _BUILT_IN.get(config.type, CustomReward)(config)
    reward.to(device)
    return reward


def _test_image(size: Size) -> Tensor:
    return torch.linspace(0, 1, 3 * size.height * size.width).view(1, 3, *size)


@contextmanager
def _named_input_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"reward {name}: {error}") from error


@contextmanager
def _named_failures(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):  # which has its own remedies
            raise
        raise RewardError(f"reward {name} failed: {type(error).__name__}: {error}{_users_line(error)}") from error


def _users_line(error: Exception) -> str:
    """The innermost line of the traceback that is neither in this package nor in an installed one."""
    not_theirs = (str(Path(__file__).parents[1]) + os.sep, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    frames = [frame for frame in extract_tb(error.__traceback__) if not frame.filename.startswith(not_theirs)]
    return f" (line {frames[-1].lineno} of {Path(frames[-1].filename).name})" if frames else ""


def _check_kind(name: str, result: Any) -> None:
    first = result[0] if isinstance(result, list | tuple) and result else result
    if isinstance(first, Mapping | str | set):
        returned = f"a {type(first).__name__}" + ("" if first is result else " for each image")
        raise RewardError(
            f"reward {name} returned {returned}: {first!r:.80}. It must return a list or a tensor with one number for "
            "each image; several scores are several entries of rewards"
        )


def _checked(name: str, scores: Tensor, images: Tensor) -> Tensor:
    count = len(images)
    is_one_for_one = count == 1 and scores.ndim == 0  # as `squeeze` leaves it
    if scores.shape not in ((count,), (count, 1)) and not is_one_for_one:
        returned = f"the shape {list(scores.shape)}" if scores.ndim else "one number"
        raise RewardError(f"reward {name} returned {returned} for {count} images; it must give one for each image")
    is_the_models_fault = images.requires_grad and (~images.isfinite()).any()  # then the loop skips the update
    if (~scores.isfinite()).any() and not is_the_models_fault:
        raise RewardError(f"reward {name} returned NaN or infinity")
    return scores.flatten()
