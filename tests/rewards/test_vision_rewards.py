"""The rewards on vision models: their values against the stock libraries', and their gradients."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

from diffusion_rl import InputError
from diffusion_rl.config.rewards import SimilarityConfig
from diffusion_rl.io.images import Size, to_pil
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.rewards.collection import Rewards
from diffusion_rl.rewards.similarity import Similarity
from tests.support import tiny
from tests.support.helpers import column, picture, train, write_pictures
from tests.support.scoring import IMAGES, PICTURES, PROMPTS, load, score


@torch.no_grad()
def stock_cosines(name, texts):
    """[pictures, texts], as the model's own processor and forward pass give them."""
    inputs = transformers.AutoProcessor.from_pretrained(name)(
        text=texts, images=PICTURES, padding="max_length", return_tensors="pt"
    )
    output = transformers.AutoModel.from_pretrained(name)(**inputs)
    return output.image_embeds @ output.text_embeds.T


@pytest.mark.parametrize("name", ["tiny", pytest.param("google/siglip-base-patch16-224", marks=pytest.mark.slow)])
def test_clip_score_matches_transformers(built, name):
    name = built("transformers_clip") if name == "tiny" else name
    cosines = stock_cosines(name, [*PROMPTS, "sunset"])
    assert_close(score("clip_score", model=name), cosines.diagonal(), atol=2e-4, rtol=0)
    steered = score("clip_score", model=name, text="sunset", negative_text=PROMPTS[0])
    assert_close(steered, cosines[:, 2] - cosines[:, 0], atol=2e-4, rtol=0)


def test_a_model_that_does_not_fit_clip_score_is_refused(built):
    with pytest.raises(InputError, match="does not embed text"):
        load("clip_score", model=built("classifier"))
    with pytest.raises(InputError, match="pretrained has no effect"):
        load("clip_score", model=built("transformers_clip"), pretrained="laion2b")


def test_a_fixed_text_needs_no_prompts(make, built):
    reward = {"type": "clip_score", "model": built("transformers_clip")}
    assert column(train(make("ddpo", "pixel", trainer={"rewards": [reward | {"text": "cat"}]})), "reward/clip_score")
    with pytest.raises(InputError, match="prompts are needed"):
        train(make("ddpo", "pixel", trainer={"rewards": [reward]}), output_dir="other")


def test_the_classifiers_probability_is_the_exponential_of_its_log(built):
    options = {"model": built("classifier"), "labels": ["dog"]}
    assert_close(score("classifier", **options), score("classifier", score="log_probability", **options).exp())


@pytest.fixture(params=["aesthetic", "open_clip", "transformers_clip", "classifier"])
def rewards(request, built):
    if request.param == "classifier":
        return load("classifier", model=built("classifier"), labels=["dog"], score="probability")
    if request.param == "aesthetic":
        torch.save(tiny.aesthetic_head().state_dict(), "head.pth")
        return load("aesthetic", model=f"local-dir:{built('open_clip')}", head="head.pth")
    prefix = "local-dir:" if request.param == "open_clip" else ""
    return load("clip_score", model=prefix + built(request.param))


def test_the_differentiable_score_is_the_reported_one_and_has_the_right_gradient(rewards):
    assert_close(rewards.with_gradient(IMAGES, PROMPTS).double(), rewards.score(IMAGES, PROMPTS), atol=5e-3, rtol=0)
    network = rewards.rewards[0].model.network.double()
    assert not any(parameter.requires_grad for parameter in network.parameters())
    images = F.avg_pool2d(IMAGES, 4).double().requires_grad_()
    assert torch.autograd.grad(rewards.with_gradient(images, PROMPTS).sum(), images)[0].abs().max() > 1e-6
    with torch.random.fork_rng():
        torch.manual_seed(0)
        assert torch.autograd.gradcheck(lambda x: rewards.with_gradient(x, PROMPTS), images, fast_mode=True)


def test_an_offloaded_reward_is_on_the_device_only_while_it_scores():
    rewards = load("tests.plugins:Travelling", "meta", offload=True)
    scorer = rewards.rewards[0].scorer
    assert scorer.device.type == "cpu"
    with rewards.scoring(Processes()):
        assert scorer.device.type == "meta"
    assert scorer.device.type == "cpu"


@pytest.mark.parametrize(("name", "device"), [("Travelling", "cpu"), ("SmoothTravelling", "meta")])
def test_only_a_differentiable_reward_gets_images_on_the_device(name, device):
    rewards = load(f"tests.plugins:{name}", "meta")
    rewards.score(IMAGES, PROMPTS)
    assert rewards.rewards[0].scorer.saw.type == device


def test_similarity_is_the_mean_cosine_with_the_liked_less_that_with_the_disliked(built, monkeypatch):
    folders = {"liked": str(write_pictures("liked", 3)), "disliked": str(write_pictures("disliked", 2, first=3))}
    config = SimilarityConfig(type="similarity", model=built("transformers_clip"), **folders)
    network = transformers.CLIPModel.from_pretrained(config.model)
    processor = transformers.AutoImageProcessor.from_pretrained(config.model)

    def embedded(pictures):
        with torch.no_grad():
            return F.normalize(network.get_image_features(**processor(pictures, return_tensors="pt")).pooler_output)

    cosines = embedded(to_pil(IMAGES)) @ embedded([picture(seed) for seed in range(5)]).T
    expected = cosines[:, :3].mean(1) - cosines[:, 3:].mean(1)
    torch.testing.assert_close(Similarity(config)(IMAGES, []), expected, atol=2e-3, rtol=0)
    monkeypatch.setattr("diffusion_rl.rewards.similarity.decode_image", None)  # the features are cached now
    Rewards([config], torch.device("cpu")).require_gradients(Size(16, 16), "")
