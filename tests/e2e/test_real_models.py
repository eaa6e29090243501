"""With real weights from the hub."""

from pathlib import Path

import matplotlib.cbook
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2.functional import gaussian_blur, pil_to_tensor

from diffusion_rl.functional import metrics
from diffusion_rl.models.vision import load_vision
from diffusion_rl.rewards.alignment import BertScore
from tests.support.helpers import column, train

pytestmark = pytest.mark.slow
ALIGNMENT = {
    "captioner": {"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "max_tokens": 16},
    "scorer": "FacebookAI/roberta-base",
}


@pytest.fixture
def portrait():
    with Image.open(Path(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))) as image:
        return pil_to_tensor(image.convert("RGB"))[None] / 255


def test_bertscore_agrees_with_the_bert_score_package():
    """The expected recalls are bert-score 0.3.13's, for roberta-base."""
    candidates = ["A cat is riding a bicycle.", "A bowl of soup", "a dog playing chess"]
    references = ["The image contains a cat riding a bike"] * 2 + ["The image contains a dog playing chess"]
    assert BertScore("FacebookAI/roberta-base", None).recall(candidates, references) == pytest.approx(
        [0.927476, 0.831963, 0.898633], abs=1e-4
    )


def test_a_real_captioner_drives_ddpo(make):
    trainer = {"rewards": [{"type": "caption_bertscore", **ALIGNMENT}], "samples_per_epoch": 2}
    run = train(make("ddpo", trainer=trainer, train={"max_steps": 1, "batch_size": 2}))
    assert 0.7 < column(run, "reward/caption_bertscore")[0] < 1
    assert column(run, "grad_norm")[0] > 0


def test_dinov2_scores_rise_with_blur_and_noise(portrait):
    crops = portrait[0].unfold(1, 128, 150).unfold(2, 128, 128).permute(1, 2, 0, 3, 4).flatten(0, 1)
    features, noise = (
        load_vision("facebook/dinov2-small").features,
        torch.randn(crops.shape, generator=torch.Generator()),
    )
    real = metrics.moments(features(crops))
    assert metrics.frechet_distance(real, real) == 0
    for damage in (lambda x: gaussian_blur(crops, 21, 10 * x), lambda x: (crops + x * noise).clamp(0, 1)):
        scores = [metrics.frechet_distance(real, metrics.moments(features(damage(x)))) for x in (0.1, 0.2, 0.4)]
        assert 0 < scores[0] < scores[1] < scores[2]
