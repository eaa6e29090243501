"""Vision-language models that describe images."""

import base64
import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers
from PIL.Image import Image

from diffusion_rl.config.rewards import LocalCaptioner, OpenAICaptioner
from diffusion_rl.errors import InputError
from diffusion_rl.io.http import request
from diffusion_rl.io.hub import Repository, loading
from diffusion_rl.io.images import encode
from diffusion_rl.parallel.precision import choose_dtype


class LocalModel:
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
        inputs = self.processor(
            text=[text] * len(images), images=[[x] for x in images], return_tensors="pt", padding=True
        )
        inputs = inputs.to(self.network.device, self.network.dtype)
        tokens = self.network.generate(**inputs, max_new_tokens=self.max_tokens, do_sample=False)
        return self.processor.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    def to(self, device: torch.device) -> None:
        self.network.to(device)
        if self._dtype is None:  # the first move is to where it runs; later ones only offload it
            self._dtype = choose_dtype("auto", device)
            self.network.to(self._dtype)


class OpenAIEndpoint:
    def __init__(self, config: OpenAICaptioner) -> None:
        self.config, self.headers = config, {"Content-Type": "application/json"}
        if config.api_key_env:
            key = os.environ.get(config.api_key_env, "").strip()
            if not (key and key.isascii() and key.isprintable()):
                raise InputError("the environment variable that captioner.api_key_env names does not hold a key")
            self.headers["Authorization"] = f"Bearer {key}"

    def __call__(self, images: list[Image], question: str) -> list[str]:
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda image: self._describe(image, question), images))

    def _describe(self, image: Image, question: str) -> str:
        config = self.config
        picture = "data:image/jpeg;base64," + base64.b64encode(encode(image, "JPEG", quality=95)).decode()
        content = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": question}]
        messages = [{"role": "user", "content": content}]
        body = {"model": config.model, "messages": messages, "max_tokens": config.max_tokens, "temperature": 0}
        url = config.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"

        def parse(reply: bytes) -> str:
            return str.strip(json.loads(reply)["choices"][0]["message"]["content"])

        return request(url, json.dumps(body).encode(), config.timeout, config.retries, parse, self.headers)

    def to(self, device: torch.device) -> None:
        """The model is elsewhere."""
