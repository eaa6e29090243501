"""Prompt lists: the DDPO paper's (Black et al. 2023), and users' files."""

from pathlib import Path

from diffusion_rl.config.data import PromptsConfig
from diffusion_rl.config.messages import nearest
from diffusion_rl.errors import InputError
from diffusion_rl.io.text import clean_line, read_text
from diffusion_rl.vision.loading import imagenet_labels

SIMPLE_ANIMALS = """cat dog horse monkey rabbit zebra spider bird sheep deer cow goat lion tiger bear raccoon fox wolf
lizard beetle ant butterfly fish shark whale dolphin squirrel mouse rat snake turtle frog chicken duck goose bee pig
turkey fly llama camel bat gorilla hedgehog kangaroo""".split()  # noqa: SIM905
ACTIVITIES = ["washing the dishes", "riding a bike", "playing chess"]

_IMAGENET = {"imagenet_animals": slice(398), "imagenet_dogs": slice(151, 269), "imagenet_all": slice(1000)}


def load_prompts(config: PromptsConfig) -> list[str]:
    if config.source is None:
        return list(config.prompts or [])
    if config.source == "simple_animals":
        return SIMPLE_ANIMALS
    if config.source in _IMAGENET:
        return imagenet_labels()[_IMAGENET[config.source]]
    if config.source == "nouns_activities":
        nouns = read_lines(config.nouns) if config.nouns else SIMPLE_ANIMALS
        activities = read_lines(config.activities) if config.activities else ACTIVITIES
        subjects = [with_article(noun) for noun in nouns]
        return [f"{subject} {activity}" for subject in subjects for activity in activities]
    if not Path(config.source).exists():
        hint = nearest(config.source, ["simple_animals", "nouns_activities", *_IMAGENET])
        raise InputError(f"data.source: {config.source} is neither a file nor a built-in list{hint}")
    return read_lines(config.source)


def read_lines(path: str) -> list[str]:
    """Return the lines of a file that are not blank."""
    lines = read_text(path).split("\n")
    cleaned = [clean_line(line, f"{path}, line {number}") for number, line in enumerate(lines, start=1)]
    entries = [line for line in cleaned if line]
    if not entries:
        raise InputError(f"{path} is empty; it should hold one entry a line")
    return entries


def with_article(noun: str) -> str:
    """Put "a" or "an" before a noun. A noun that has an article keeps it."""
    if noun.lower().startswith(("a ", "an ", "the ")):
        return noun
    import inflect  # slow to import

    return inflect.engine().a(noun)
