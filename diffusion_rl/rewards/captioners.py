"""Vision-language models that describe images."""

import base64
import json
import os
from typing import Any

import torch
import transformers
from PIL.Image import Image

from diffusion_rl.config.rewards import LocalCaptioner, OpenAICaptioner
from diffusion_rl.errors import InputError
from diffusion_rl.io.http import StatusError, request
from diffusion_rl.io.hub import Repository, loading
from diffusion_rl.io.images import encode
from diffusion_rl.io.threads import DaemonPool
from diffusion_rl.parallel.precision import choose_dtype
from diffusion_rl.redaction import remember

_PARALLEL_REQUESTS = 8


class LocalModel:
    """A transformers image-to-text model that runs in this process."""

    def __init__(self, config: LocalCaptioner) -> None:
        self.max_tokens = config.max_tokens
        self._dtype: torch.dtype | None = None
        self.network = Repository(config.model).network(transformers.AutoModelForImageTextToText, dtype="auto")
        with loading(f"the processor of {config.model}"):
            self.processor: Any = transformers.AutoProcessor.from_pretrained(config.model)
        self.processor.tokenizer.padding_side = "left"
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            self.processor.image_processor.do_image_splitting = False  # tiles of a generated image add only time

    def __call__(self, images: list[Image], question: str) -> list[str]:
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
        text = self.processor.apply_chat_template([message], add_generation_prompt=True)
        one_image_each = [[image] for image in images]
        inputs = self.processor(text=[text] * len(images), images=one_image_each, return_tensors="pt", padding=True)
        inputs = inputs.to(self.network.device, self.network.dtype)
        tokens = self.network.generate(**inputs, max_new_tokens=self.max_tokens, do_sample=False)
        prompt_length = inputs.input_ids.shape[1]
        return self.processor.batch_decode(tokens[:, prompt_length:], skip_special_tokens=True)

    def to(self, device: torch.device) -> None:
        self.network.to(device)
        if self._dtype is None:  # the first move is to where it runs; later ones only offload it
            self._dtype = choose_dtype("auto", device)
            self.network.to(self._dtype)


class OpenAIEndpoint:
    """A model behind OpenAI's chat completions protocol."""

    def __init__(self, config: OpenAICaptioner) -> None:
        self.config = config
        self.url = config.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self.options = {"max_tokens": config.max_tokens, "temperature": 0}
        self.headers = {"Content-Type": "application/json"}
        self._pool = DaemonPool(_PARALLEL_REQUESTS)
        if config.api_key_env:
            key = os.environ.get(config.api_key_env, "").strip()
            if not (key and key.isascii() and key.isprintable()):
                raise InputError("the environment variable that captioner.api_key_env names does not hold a key")
            remember(key)
            self.headers["Authorization"] = f"Bearer {key}"

    def __call__(self, images: list[Image], question: str) -> list[str]:
        return list(self._pool.map(lambda image: self._describe(image, question), images))

    def _describe(self, image: Image, question: str) -> str:
        picture = "data:image/jpeg;base64," + base64.b64encode(encode(image, "JPEG", quality=95)).decode()
        content = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": question}]
        chat = {"model": self.config.model, "messages": [{"role": "user", "content": content}]}

        options = self.options
        while True:
            body = json.dumps(chat | options).encode()
            try:
                return request(self.url, body, self.config.timeout, self.config.retries, _caption, self.headers)
            except StatusError as refusal:
                adapted = _adapt_options(options, refusal)
                if adapted == options:
                    raise
                options = adapted
                self.options = adapted  # later requests are spared the refusal

    def to(self, device: torch.device) -> None:
        """Do nothing, because the server holds the model."""


def _caption(reply: bytes) -> str:
    content = json.loads(reply)["choices"][0]["message"]["content"]
    if content is None:  # the model declined, or spent all of its tokens on reasoning
        return ""
    return content.strip()


def _adapt_options(options: dict[str, int], refusal: StatusError) -> dict[str, int]:
    """Change the options that a refusal names. Newer OpenAI models renamed the token limit and fix the temperature."""
    adapted = dict(options)
    if refusal.response.status not in (400, 422):
        return adapted
    names_the_limit = "max_tokens" in refusal.reason or "max_completion_tokens" in refusal.reason
    if names_the_limit and "max_tokens" in adapted:
        adapted["max_completion_tokens"] = adapted.pop("max_tokens")
    if "temperature" in refusal.reason:
        adapted.pop("temperature", None)
    return adapted
