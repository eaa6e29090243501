"""Vision-language models, which answer a question about each image."""

import base64
import json
import math
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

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
from diffusion_rl.rewards.remote import json_headers

Answer = TypeVar("Answer")
Shown = Image | tuple[Image, ...]
"""The picture that a question is about, or several in order."""

_TOP_LOGPROBS, _FEW_TOP_LOGPROBS = 20, 5  # the most that OpenAI gives, and that some of Azure's deployments do
_CONTENT_REFUSAL = re.compile(r"safety|content[ _](policy|filter|management)|moderation|inappropriate", re.IGNORECASE)


class YesNo(NamedTuple):
    """The probabilities that an answer's first token is each word, in any case and with any spaces."""

    yes: float
    no: float


class NoAnswer(str):
    """The empty text of a model that declined, or that spent all of its tokens on reasoning."""


def _each(shown: Shown) -> list[Image]:
    return list(shown) if isinstance(shown, tuple) else [shown]


def _as_url(image: Image) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(encode(image, "JPEG", quality=95)).decode()


def _spells(token: str, word: str) -> bool:
    return token.strip().lower() == word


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

    def __call__(self, images: Sequence[Shown], questions: list[str]) -> list[str]:
        inputs = self._inputs(images, questions)
        tokens = self.network.generate(**inputs, max_new_tokens=self.max_tokens, do_sample=False)
        prompt_length = inputs.input_ids.shape[1]
        return self.processor.batch_decode(tokens[:, prompt_length:], skip_special_tokens=True)

    def yes_or_no(self, images: Sequence[Shown], questions: list[str]) -> list[YesNo]:
        # Unlike a plain forward pass, `generate` leaves the padding out of the positions.
        output = self.network.generate(
            **self._inputs(images, questions),
            max_new_tokens=1,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        probabilities = output.logits[0].cpu().double().softmax(1)
        yes = probabilities[:, self._answer_tokens["yes"]].sum(1)
        no = probabilities[:, self._answer_tokens["no"]].sum(1)
        return [YesNo(*pair) for pair in zip(yes.tolist(), no.tolist(), strict=True)]

    @cached_property
    def _answer_tokens(self) -> dict[str, list[int]]:
        tokenizer = self.processor.tokenizer
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        found = {}
        for word in YesNo._fields:
            found[word] = [token for token, text in enumerate(texts) if _spells(text, word)]
            if not found[word]:
                raise InputError(f'{tokenizer.name_or_path} has no single token for "{word}"')
        return found

    def _inputs(self, images: Sequence[Shown], questions: list[str]) -> Any:
        texts = []
        pictures = list(map(_each, images))
        for own, question in zip(pictures, questions, strict=True):
            message = {"role": "user", "content": [*[{"type": "image"}] * len(own), {"type": "text", "text": question}]}
            texts.append(self.processor.apply_chat_template([message], add_generation_prompt=True))
        inputs = self.processor(text=texts, images=pictures, return_tensors="pt", padding=True)
        return inputs.to(self.network.device, self.network.dtype)

    def to(self, device: torch.device) -> None:
        self.network.to(device)
        if self._dtype is None:  # the first move is to where it runs; later ones only offload it
            self._dtype = choose_dtype("auto", device)
            for parameter in self.network.parameters():  # buffers, such as rotary frequencies, keep their precision
                if parameter.is_floating_point():
                    parameter.data = parameter.data.to(self._dtype)


class OpenAIEndpoint:
    """A model behind OpenAI's chat completions protocol."""

    def __init__(self, config: OpenAICaptioner) -> None:
        self.config = config
        self.url = config.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self.options = {"max_tokens": config.max_tokens, "temperature": 0}
        self.headers = json_headers(config.api_key_env)
        self._pool = DaemonPool(config.parallel_requests)

    def __call__(self, images: Sequence[Shown], questions: list[str]) -> list[str]:
        return list(self._pool.map(self._describe, images, questions))

    def yes_or_no(self, images: Sequence[Shown], questions: list[str]) -> list[YesNo]:
        return list(self._pool.map(self._weigh, images, questions))

    def _describe(self, image: Shown, question: str) -> str:
        no_answer: str = NoAnswer()
        return self._ask(image, question, _caption, no_answer)

    def _weigh(self, image: Shown, question: str) -> YesNo:
        neither = cast(YesNo | None, YesNo(0.0, 0.0))
        advice = "use a model that answers at once, or ask for a mark and set scale and a larger vlm.max_tokens"
        try:
            answer = self._ask(image, question, _yes_or_no, neither, logprobs=True)
        except StatusError as refusal:
            if not re.search(r"max_\w*tokens|logprobs", refusal.reason):
                raise
            raise InputError(f"{refusal}. A yes/no judge reads one token's probabilities; {advice}") from None
        if answer is None:
            raise InputError(f"{self.url} gave no top_logprobs, which a yes/no judge needs; {advice}")
        return answer

    def _ask(
        self, image: Shown, question: str, parse: Callable[[bytes], Answer], if_refused: Answer, **extras: int
    ) -> Answer:
        pictures = [{"type": "image_url", "image_url": {"url": _as_url(picture)}} for picture in _each(image)]
        content = [*pictures, {"type": "text", "text": question}]
        chat = {"model": self.config.model, "messages": [{"role": "user", "content": content}]}

        options = ({"top_logprobs": _TOP_LOGPROBS} if extras else {}) | self.options
        while True:
            body = json.dumps(chat | extras | options | self.config.extra).encode()
            try:
                return request(self.url, body, self.config.timeout, self.config.retries, parse, self.headers)
            except StatusError as refusal:
                adapted = _adapt_options(options, refusal)
                if adapted == options and _refuses_the_picture(refusal):
                    return if_refused
                if adapted == options:
                    raise
                options = adapted
                self.options = adapted  # later requests are spared the refusal

    def to(self, device: torch.device) -> None:
        """Do nothing, because the server holds the model."""


def _caption(reply: bytes) -> str:
    choice = json.loads(reply)["choices"][0]
    content = choice["message"]["content"]
    if content is None or (not content and choice.get("finish_reason") in ("length", "content_filter")):
        return NoAnswer()
    return content.strip()


def _yes_or_no(reply: bytes) -> YesNo | None:
    """None if the reply has no log-probabilities. A word that is not among the likeliest tokens counts as 0."""
    match json.loads(reply)["choices"][0]:
        case {"finish_reason": "content_filter"}:
            return YesNo(0.0, 0.0)
        case {"message": {"refusal": str(reason)}} if reason:
            return YesNo(0.0, 0.0)
        case {"logprobs": {"content": [{"top_logprobs": list(likeliest)}, *_]}} if likeliest:
            yes = sum(math.exp(entry["logprob"]) for entry in likeliest if _spells(entry["token"], "yes"))
            no = sum(math.exp(entry["logprob"]) for entry in likeliest if _spells(entry["token"], "no"))
            return YesNo(yes, no)
    return None


def _refuses_the_picture(refusal: StatusError) -> bool:
    """Hosted models refuse some harmless pictures with an error, and would do so again on every resume."""
    return refusal.response.status in (400, 403, 422) and bool(_CONTENT_REFUSAL.search(refusal.reason))


def _adapt_options(options: dict[str, int], refusal: StatusError) -> dict[str, int]:
    """Change the options that a refusal names. Newer OpenAI models renamed the token limit and fix the temperature."""
    adapted = dict(options)
    if refusal.response.status not in (400, 422):
        return adapted
    names_the_limit = "max_tokens" in refusal.reason or "max_completion_tokens" in refusal.reason
    if names_the_limit and "max_tokens" in adapted:
        adapted["max_completion_tokens"] = adapted.pop("max_tokens")
    if "top_logprobs" in refusal.reason and "top_logprobs" in adapted:
        adapted["top_logprobs"] = _FEW_TOP_LOGPROBS
    if "temperature" in refusal.reason:
        adapted.pop("temperature", None)
    return adapted


def load_vlm(config: LocalCaptioner | OpenAICaptioner) -> LocalModel | OpenAIEndpoint:
    return LocalModel(config) if isinstance(config, LocalCaptioner) else OpenAIEndpoint(config)
