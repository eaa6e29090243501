"""What the worker draws for the page: rounds to rate, spare pictures for the next round, and trials of the dial."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from diffusion_rl.critic.features import Recipe
from diffusion_rl.critic.guide import Critic
from diffusion_rl.critic.pool import Taste
from diffusion_rl.critic.standing import round_strength
from diffusion_rl.critic.steering import Steering
from diffusion_rl.critic.store import Index, Rating, Round, next_draw
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.io.images import encode, to_pil
from diffusion_rl.page.board import Board, Draft
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.trainers.critic import CriticTrainer
from diffusion_rl.trainers.rewarded import GROUP_SIZE

TRIAL_SEEDS = 4
_LARGEST_BATCH = 4  # so that pictures keep coming, and a send is answered soon


class _Spare(NamedTuple):
    picture: bytes
    prompt: str
    features: list[Tensor]
    strength: float


class Drawer:
    """Each method does one short piece of work if there is any, and says whether there was."""

    def __init__(self, board: Board, trainer: CriticTrainer) -> None:
        self.board = board
        self.trainer = trainer
        self.steering = Steering(trainer.model, trainer.start, trainer.config, Processes(), Recipe())
        self.batch_size = min(self.steering.settings.batch_size, _LARGEST_BATCH)
        self.pool = trainer.new_pool(self.steering)
        self.taste: Taste | None = None
        self.number = 0
        """That of the next round."""
        self._seen: tuple[list[Round], list[str]] = ([], [])
        """The board's rounds and prompts, as they were when it last looked for something to learn."""
        self._learned: tuple[list[Round], list[str]] | None = None
        self._spares: list[_Spare] = []
        self._trial_critic: Critic | None = None
        self._keys = count()

    def work(self) -> bool:
        return self._learn() or self._draw_trial() or self._draw_round() or self._draw_spares()

    def _learn(self) -> bool:
        board = self.board
        self._seen = sent, prompts = board.store.rounds, board.prompts
        rounds = [*self.trainer.scored, *sent]
        self.number = max(self.number, next_draw(rounds))
        self.trainer.prompts.training = prompts
        if any(saved.ratings for saved in rounds) and not any(map(self._has_drawings, rounds)):
            contrast = self._draft_as_contrast()
            if self.taste and not contrast:
                return False
            rounds += contrast
        if not prompts or self._learned == (rounds, prompts):
            return False
        board.say("Learning from your ratings")
        self.pool.read(rounds, prompts, self.trainer.prompts.with_key)
        self.taste = self.pool.fit()
        self._learned = rounds, prompts
        with board.changing():
            board.has_taste = self.taste is not None
            board.learned_from = sent
        return True

    def _has_drawings(self, saved: Round) -> bool:
        return saved.index.origin is None and any(rating.prompt in self.board.prompts for rating in saved.ratings)

    def _draft_as_contrast(self) -> list[Round]:
        """Examples need some of the model's own pictures beside them, before any round has been sent."""
        draft, folder = self.board.unsent.draft, self.board.draft_folder
        ratings = [Rating(file=f"{row:02}.png", prompt=own) for row, own in enumerate(draft.prompts if draft else [])]
        if not (draft and all((folder / rating.file).is_file() for rating in ratings)):
            return []
        return [Round(draft.number, folder, Index(ratings=ratings, source="model", strength=draft.strength))]

    @property
    def _round_critic(self) -> Critic | None:
        pictures = self.pool.pictures
        has_enough = len(pictures) >= self.trainer.settings.first_scores or not all(own.is_drawn for own in pictures)
        return self.taste.critic if self.taste and has_enough else None

    def _round_prompts(self, number: int) -> list[str]:
        return self.trainer.prompts.in_groups(number, self.trainer.settings.samples_per_epoch)

    def draw(
        self, prompts: Sequence[str], rows: Sequence[int], key: str, critic: Critic | None, strength: float
    ) -> Tensor:
        return self.steering.draw(prompts, generators_for(rows, self.steering.seed, key), critic, strength)

    @torch.no_grad()
    def as_files(self, latents: Tensor) -> list[bytes]:
        return [encode(image, "PNG") for image in to_pil(self.trainer.model.decode(latents))]

    def _draw_round(self) -> bool:
        board = self.board
        draft = board.unsent.draft
        if draft is None:
            return self._start_round()
        self.number = max(self.number, draft.number + 1)
        missing = [row for row in range(len(draft.prompts)) if row not in board.drawn]
        if not missing:
            return False
        board.say("Drawing steered pictures" if draft.strength else "Drawing")
        rows = missing[: max(1, min(self.batch_size, len(board.drawn) // 3))]  # the first ones come singly
        prompts = [self.trainer.prompts.with_key(draft.prompts[row]) for row in rows]
        latents = self.draw(prompts, rows, f"round {draft.number}", self._round_critic, draft.strength)
        for row, picture in zip(rows, self.as_files(latents), strict=True):
            board.add_picture(draft, row, picture)
        return True

    def _start_round(self) -> bool:
        """Of each few spares, the critic that has just learned from the last round picks one."""
        board, critic = self.board, self._round_critic
        if not board.prompts:
            return False
        with board.changing():
            if self._seen != (board.store.rounds, board.prompts):  # which is to be learned first
                return True
            prompts = self._round_prompts(self.number)
            strength = round_strength(board.store.rounds) if critic else 0.0
            draft = Draft(number=self.number, prompts=list(map(str, prompts)), strength=strength)
            board.start_round(draft)
        spares = {row: spare for row, spare in enumerate(self._spares) if spare.prompt == prompts[row]}
        rows = [row for row, spare in spares.items() if not spare.strength]
        if critic:
            values = {row: float(critic.values(spare.features, [spare.prompt])) for row, spare in spares.items()}
            rows = [max(group, key=values.__getitem__) for group in chunks(list(spares), GROUP_SIZE)]
        for row in rows:
            board.add_picture(draft, row, spares[row].picture)
        self._spares = []
        return True

    def _draw_spares(self) -> bool:
        """Draw ahead while the person looks."""
        prompts = self._round_prompts(self.number) if self.trainer.prompts.training else []
        rows = range(len(prompts))[len(self._spares) :][: self.batch_size]
        if not rows:
            return False
        self.board.say("Drawing ahead while you look")
        critic = self._round_critic
        strength = round_strength(self.board.store.rounds) if critic else 0.0
        batch = [prompts[row] for row in rows]
        latents = self.draw(batch, rows, f"spares {self.number}", critic, strength)
        blocks = self.steering.features_of(latents, batch, generators_for(rows, self.steering.seed, "spares"))
        for row, picture in enumerate(self.as_files(latents)):
            self._spares.append(_Spare(picture, batch[row], [block[row : row + 1] for block in blocks], strength))
        return True

    def _draw_trial(self) -> bool:
        """A turn of the dial is answered at once. A new taste waits until the round has been drawn."""
        board, trial = self.board, self.board.trial
        if trial is None:
            return False
        critic, strength = self.taste.critic if self.taste else None, board.strength
        draft = board.unsent.draft
        is_round_drawn = draft is not None and len(board.drawn) == len(draft.prompts)
        has_new_taste = critic is not self._trial_critic
        may_follow_taste = is_round_drawn or not trial.steered
        if strength != trial.strength or (has_new_taste and may_follow_taste):
            self._trial_critic = critic
            with board.changing():
                trial.steered = []
                trial.strength = strength
        critic = self._trial_critic
        is_steered = critic is not None and len(trial.steered) < len(trial.plain)
        keys = trial.steered if is_steered else trial.plain
        if len(keys) == TRIAL_SEEDS:
            return False
        board.say("Drawing your trial")
        (picture,) = self.as_files(
            self.draw([trial.prompt], [len(keys)], "trial", critic if is_steered else None, strength)
        )
        with board.changing():
            keys.append(next(self._keys))
            board.shown = {key: own for key, own in board.shown.items() if key in (*trial.plain, *trial.steered)}
            board.shown[keys[-1]] = picture
        return True
