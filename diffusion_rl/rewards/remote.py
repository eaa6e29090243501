"""Rewards on a server that speaks JSON over HTTP. docs/rewards.md has the protocol."""

import base64
import json
import os

from torch import Tensor

from diffusion_rl.config.rewards import HttpConfig
from diffusion_rl.errors import InputError
from diffusion_rl.io.http import request
from diffusion_rl.io.images import encode, to_pil
from diffusion_rl.models.editing import fields_of
from diffusion_rl.redaction import remember
from diffusion_rl.rewards.base import Reward


def json_headers(api_key_env: str | None) -> dict[str, str]:
    """The headers of a JSON request, with the key that the environment variable holds."""
    headers = {"Content-Type": "application/json"}
    if api_key_env:
        key = os.environ.get(api_key_env, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            # The variable's name is left out, because it may be a key that was pasted there.
            raise InputError("the environment variable that api_key_env names does not hold a key")
        remember(key)
        headers["Authorization"] = f"Bearer {key}"
    return headers


class HttpReward(Reward):
    def __init__(self, config: HttpConfig) -> None:
        self.config = config
        self.headers = json_headers(config.api_key_env)

    def __call__(self, images: Tensor, prompts: list[str]) -> list[float]:
        batch = {
            "images": [base64.b64encode(encode(image, "PNG")).decode() for image in to_pil(images)],
            "prompts": prompts,
            "fields": [fields_of(prompt) for prompt in prompts],
        }
        body = json.dumps(batch).encode()
        reply = request(self.config.url, body, self.config.timeout, self.config.retries, json.loads, self.headers)
        match reply:
            case {"scores": list(scores)} if all(isinstance(score, int | float | None) for score in scores):
                return scores
        raise ValueError(f'{self.config.url} must answer {{"scores": [...]}}, with one number an image')
