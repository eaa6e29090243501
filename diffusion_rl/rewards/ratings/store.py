"""Ratings on disk. They are a person's time, so they are in no run's ledger, and nothing ever deletes or changes one.

docs/runs.md describes the format.
"""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field

from diffusion_rl.errors import InputError
from diffusion_rl.io.files import atomic, hash_texts, sha256

FORMAT_VERSION = 1
FOLDER = "ratings"
_INDEX = "round.json"


class Rating(BaseModel):
    file: str = Field(pattern=r"^\d+\.png$")
    prompt: str
    liked: bool


class _Index(BaseModel):
    format_version: int
    ratings: list[Rating]


class SavedRound(NamedTuple):
    number: int
    folder: Path
    ratings: list[Rating]
    """A round that was skipped has none."""


class RatingStore:
    """A folder with one subfolder for each round that was sent."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        numbered = [(re.fullmatch(r"round-(\d+)", path.name), path) for path in folder.glob("round-*")]
        self.rounds = sorted(SavedRound(int(match[1]), path, _read(path)) for match, path in numbered if match)

    @property
    def next_number(self) -> int:
        return max((saved.number for saved in self.rounds), default=-1) + 1

    def save(self, number: int, pictures: Sequence[bytes], prompts: Sequence[str], liked: Sequence[bool]) -> None:
        """The round is on the disk, whole, when this returns."""
        rows = enumerate(zip(prompts, liked, strict=True))
        ratings = [Rating(file=f"{row:02}.png", prompt=prompt, liked=is_liked) for row, (prompt, is_liked) in rows]
        path = self.folder / f"round-{number:04}"
        if path.exists():
            raise FileExistsError(f"{path} holds other ratings")
        with atomic(path) as partial:
            partial.mkdir()
            for rating, picture in zip(ratings, pictures, strict=True):
                (partial / rating.file).write_bytes(picture)
            index = _Index(format_version=FORMAT_VERSION, ratings=ratings)
            (partial / _INDEX).write_text(json.dumps(index.model_dump(), indent=1))
        self.rounds.append(SavedRound(number, path, ratings))

    def copy_in(self, other: "RatingStore") -> None:
        """Add the rounds of `other` that are not here yet."""
        known = set(map(_identity, self.rounds))
        for saved in other.rounds:
            if saved.ratings and _identity(saved) not in known:
                pictures = [(saved.folder / rating.file).read_bytes() for rating in saved.ratings]
                prompts = [rating.prompt for rating in saved.ratings]
                self.save(self.next_number, pictures, prompts, [rating.liked for rating in saved.ratings])


def open_ratings(location: str) -> RatingStore:
    """The ratings of a run, or a folder of them."""
    inside = Path(location, FOLDER)
    store = RatingStore(inside if inside.is_dir() else Path(location))
    if not store.rounds:
        raise InputError(f"source: {location} holds no ratings")
    return store


def _read(folder: Path) -> list[Rating]:
    try:
        content = json.loads((folder / _INDEX).read_bytes())
        version = content["format_version"]
        ratings = _Index.model_validate(content).ratings if version <= FORMAT_VERSION else []
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{folder / _INDEX} is missing or damaged; mend it, or move its folder away") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} has ratings format {version}; upgrade diffusion_rl to read it")
    for rating in ratings:
        if not (folder / rating.file).is_file():
            raise InputError(f"{folder / rating.file} is missing; put it back, or move its folder away")
    return ratings


def _identity(saved: SavedRound) -> str:
    return hash_texts(sha256(saved.folder / rating.file) for rating in saved.ratings)


def copy_ratings(earlier: Path, run: Path) -> None:
    """Give a run that goes on in a new folder the ratings that its checkpoint counts on."""
    if (earlier / FOLDER).is_dir() and not (run / FOLDER).exists():
        with atomic(run / FOLDER) as partial:
            shutil.copytree(earlier / FOLDER, partial)
