"""PickScore and HPSv2, on tiny models in the published layouts, against the stock libraries."""

import json
import shutil
from pathlib import Path

import open_clip
import pytest
import torch
import transformers
from torch.testing import assert_close
from torchvision.transforms.v2.functional import pil_to_tensor

from diffusion_rl import InputError
from diffusion_rl.io import hub
from tests.support.helpers import column, picture, train
from tests.support.scoring import IMAGES, PICTURES, PROMPTS, Trap, load, score


@pytest.fixture
def pickscore(built):
    """The weights and the processor in separate folders, the second in the old format that LAION's has."""
    shutil.copytree(built("transformers_clip"), "weights", ignore=shutil.ignore_patterns("*token*", "*processor*"))
    transformers.AutoTokenizer.from_pretrained(built("transformers_clip")).save_pretrained("processor")
    shutil.copy("weights/config.json", "processor")
    old_format = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 32, "crop_size": 32, "resample": 3}
    Path("processor/preprocessor_config.json").write_text(json.dumps(old_format))
    return {"model": "weights", "processor": "processor"}


@pytest.fixture
def hpsv2(built):
    """A checkpoint as HPSv2 publishes it: half-precision weights under `state_dict`."""
    folder = Path(built("open_clip"))
    shape = json.loads((folder / "open_clip_config.json").read_text())["model_cfg"]
    Path("tiny-hps.json").write_text(json.dumps(shape))
    open_clip.add_model_config(Path("tiny-hps.json").absolute())
    network = open_clip.create_model(f"local-dir:{folder}")
    torch.save({"state_dict": network.half().state_dict()}, "hps.pt")
    return {"architecture": "tiny-hps", "checkpoint": "hps.pt"}


@torch.no_grad()
def test_pickscore_is_the_models_own_logit(built, pickscore):
    processor = transformers.AutoProcessor.from_pretrained(built("transformers_clip"))
    inputs = processor(text=PROMPTS, images=PICTURES, padding=True, return_tensors="pt")
    logits = transformers.AutoModel.from_pretrained("weights")(**inputs).logits_per_image
    assert_close(score("pickscore", **pickscore), logits.diagonal(), atol=3e-3, rtol=0)


@pytest.mark.parametrize("size", [(48, 40), (25, 64), (16, 16)])
@torch.no_grad()
def test_hpsv2_is_the_cosine_on_the_padded_image(hpsv2, size):
    network, _, preprocess = open_clip.create_model_and_transforms("tiny-hps", image_resize_mode="longest")
    network.load_state_dict(torch.load("hps.pt")["state_dict"])
    pictures = [picture(seed, size) for seed in range(2)]
    seen = network.eval().encode_image(torch.stack([preprocess(image) for image in pictures]))
    expected = torch.cosine_similarity(seen, network.encode_text(open_clip.tokenize(PROMPTS)))
    images = torch.stack([pil_to_tensor(image) for image in pictures]) / 255
    assert_close(score("hpsv2", images, **hpsv2), expected, atol=2e-4, rtol=0)


def test_hpsv2_fetches_the_published_file(hpsv2, monkeypatch):
    fetched = []
    monkeypatch.setattr(hub, "hf_hub_download", lambda *place, revision: fetched.append(place) or "hps.pt")
    load("hpsv2", architecture="tiny-hps")
    assert fetched == [("xswu/HPSv2", "HPS_v2.1_compressed.pt")]


def test_weights_that_are_missing_or_hold_code_are_refused(hpsv2, pickscore, built):
    weights = torch.load("hps.pt")["state_dict"]
    torch.save({"state_dict": weights, "extra": Trap()}, "code.pt")
    del weights["visual.proj"]
    torch.save({"state_dict": weights}, "partial.pt")
    for file, message in {"code.pt": "Weights only", "partial.pt": "visual.proj", "no.pt": "neither a file"}.items():
        with pytest.raises(InputError, match=message):
            load("hpsv2", **hpsv2 | {"checkpoint": file})
    assert not Path("sprung").exists()
    with pytest.raises(ValueError, match="weights come from checkpoint"):
        load("hpsv2", architecture=f"local-dir:{built('open_clip')}")
    with pytest.raises(InputError, match="not a CLIP"):
        load("pickscore", **pickscore | {"model": built("bert")})


@pytest.mark.parametrize("kind", ["pickscore", "hpsv2"])
def test_the_gradient_is_that_of_the_reported_score(request, kind):
    rewards = load(kind, **request.getfixturevalue(kind))
    assert_close(rewards.with_gradient(IMAGES, PROMPTS).double(), rewards.score(IMAGES, PROMPTS), atol=1e-3, rtol=0.02)
    rewards.rewards[0].model.network.double()
    images = torch.nn.functional.avg_pool2d(IMAGES, 4).double().requires_grad_()
    assert torch.autograd.grad(rewards.with_gradient(images, PROMPTS).sum(), images)[0].abs().max() > 1e-6
    with torch.random.fork_rng():
        torch.manual_seed(0)
        assert torch.autograd.gradcheck(lambda x: rewards.with_gradient(x, PROMPTS), images, fast_mode=True)


def test_both_drive_reward_backprop(make, pickscore, hpsv2):
    rewards = [{"type": "pickscore", **pickscore}, {"type": "hpsv2", **hpsv2}]
    run = train(make("reward_backprop", trainer={"rewards": rewards}, train={"max_steps": 1}))
    assert column(run, "grad_norm")[0] > 0
