"""Prompt alignment: the BERTScore recall of a caption of the image (Black et al. 2023)."""

import io
import pickle
from collections.abc import Sequence
from typing import NoReturn

import torch
import transformers
from PIL.Image import Image
from torch import Tensor

from diffusion_rl.config.rewards import CaptionConfig, LlavaServer, LocalCaptioner, OpenAICaptioner
from diffusion_rl.errors import InputError
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.metrics import bertscore_recall
from diffusion_rl.io.http import request
from diffusion_rl.io.hub import Repository
from diffusion_rl.io.images import encode, to_pil
from diffusion_rl.rewards.base import Reward
from diffusion_rl.rewards.captioners import load_vlm

# The layers that the bert-score package uses.
_LAYERS = {
    "deberta-xlarge-mnli": 40,
    "deberta-large-mnli": 18,
    "roberta-large": 17,
    "roberta-base": 10,
    "bert-base-uncased": 9,
    "distilbert-base-uncased": 5,
}
_LLAVA_BATCH_SIZE = 16


class BertScore:
    """BERTScore (Zhang et al. 2020) on one hidden layer of a text encoder."""

    def __init__(self, name: str, layer: int | None) -> None:
        self.layer = layer or _LAYERS.get(name.rpartition("/")[2], 0)
        if not self.layer:
            raise InputError(f"scorer_layer is needed for {name}; it is known only for {', '.join(_LAYERS)}")
        self.network = Repository(name).network(transformers.AutoModel, unused=("pooler.",))
        self.tokenizer = Repository(name).tokenizer(transformers.AutoTokenizer)
        layers = self.network.config.num_hidden_layers
        if self.layer > layers:
            raise InputError(f"scorer_layer = {self.layer}: {name} has {layers} layers")

    def _embed_tokens(self, text: str) -> Tensor:
        # As in bert-score, RoBERTa's first word gets the leading space that its other words have.
        prefix = " " if self.network.config.model_type == "roberta" else ""
        ids = self.tokenizer(prefix + text.strip(), truncation=True, max_length=512, return_tensors="pt").input_ids
        output = self.network(ids.to(self.network.device), output_hidden_states=True)
        return output.hidden_states[self.layer][0]

    @torch.no_grad()
    def recall(self, candidates: list[str], references: list[str]) -> list[float]:
        """The start and end markers of a reference are not scored, and an empty candidate scores 0."""
        embeddings = {text: self._embed_tokens(text) for text in {*candidates, *references}}
        scores = []
        for candidate, reference in zip(candidates, references, strict=True):
            if candidate.strip():
                reference_words = embeddings[reference][1:-1]
                scores.append(float(bertscore_recall(embeddings[candidate], reference_words)))
            else:
                scores.append(0.0)
        return scores


class CaptionScore(Reward):
    """Captions each image, and scores the caption against its prompt."""

    def __init__(self, config: CaptionConfig, captioner: LocalCaptioner | OpenAICaptioner) -> None:
        self.config = config
        self.describe = load_vlm(captioner)
        self.scorer = BertScore(config.scorer, config.scorer_layer)

    def __call__(self, images: Tensor, prompts: list[str]) -> list[float]:
        references = [self.config.reference.replace("{prompt}", prompt) for prompt in prompts]
        captions = self.describe(to_pil(images), [self.config.question] * len(images))
        return self.scorer.recall(captions, references)

    def to(self, device: torch.device) -> None:
        self.describe.to(device)
        self.scorer.network.to(device)


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("only plain data is read")


class LlavaServerScore(Reward):
    """Asks the DDPO authors' LLaVA-server, which both captions and scores."""

    def __init__(self, config: CaptionConfig, server: LlavaServer) -> None:
        if config.offload:
            raise InputError("offload has no effect, because the LLaVA-server holds the networks")
        self.config = config
        self.server = server

    def __call__(self, images: Tensor, prompts: list[str]) -> list[float]:
        image_batches = chunks(to_pil(images), _LLAVA_BATCH_SIZE)
        prompt_batches = chunks(prompts, _LLAVA_BATCH_SIZE)
        scores = []
        for image_batch, prompt_batch in zip(image_batches, prompt_batches, strict=True):
            scores += self._ask(image_batch, prompt_batch)
        return scores

    def _ask(self, images: Sequence[Image], prompts: Sequence[str]) -> list[float]:
        body = {
            "images": [encode(image, "JPEG", quality=80) for image in images],
            "queries": [[self.config.question] for _ in images],
            "answers": [[self.config.reference.replace("{prompt}", prompt)] for prompt in prompts],
        }

        def parse(reply: bytes) -> list[float]:
            rows = _PlainDataUnpickler(io.BytesIO(reply)).load()["recall"]
            if len(rows) != len(images):
                raise ValueError("there should be one row for each image")
            return [float(row[0] if isinstance(row, list) else row) for row in rows]

        payload = pickle.dumps(body, protocol=4)
        headers = {"Content-Type": "application/octet-stream"}
        return request(self.server.url, payload, self.server.timeout, self.server.retries, parse, headers)


def alignment_reward(config: CaptionConfig) -> Reward:
    if isinstance(config.captioner, LlavaServer):
        return LlavaServerScore(config, config.captioner)
    return CaptionScore(config, config.captioner)
