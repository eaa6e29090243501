"""FLUX.1 Kontext, FLUX.2 klein and Qwen-Image-Edit, against their stock editing pipelines."""

import json
import shutil
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
import torch
import transformers
from diffusers.pipelines.flux2.image_processor import Flux2ImageProcessor
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus
from PIL import Image
from torch.testing import assert_close
from torchvision.transforms.v2.functional import pil_to_tensor

from diffusion_rl import InputError
from diffusion_rl.cli import main
from diffusion_rl.config.rewards import JudgeConfig, SimilarityConfig
from diffusion_rl.data.loading import buckets_for
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.io.images import Size
from diffusion_rl.models.editing import SourcePicture, source_images, with_source
from diffusion_rl.models.families import qwen_image
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.loading import load_model
from diffusion_rl.models.sampler import generate
from diffusion_rl.rewards.judge import Judge
from diffusion_rl.rewards.similarity import Similarity
from diffusion_rl.runs.previews import read_samples
from tests import plugins
from tests.models.test_large_flows import drawn_by_the_card
from tests.support.helpers import (
    assert_same_image,
    assert_same_run,
    build,
    column,
    first_batch,
    open_model,
    pairs,
    parse,
    picture,
    saved,
    serve,
    stock_pipeline,
    train,
    with_sources,
    write_tar,
)
from tests.support.tiny import EDITORS

pytestmark = pytest.mark.long
STOCK_DIMENSIONS = pipeline_qwenimage_edit.calculate_dimensions


@pytest.fixture(autouse=True)
def small_sources(monkeypatch):
    """Qwen's pipelines enlarge every source to a million pixels, and klein's refuses small ones."""
    monkeypatch.setattr(qwen_image, "_SOURCE_AREA", 40**2)
    monkeypatch.setattr(
        pipeline_qwenimage_edit, "calculate_dimensions", lambda _area, ratio: STOCK_DIMENSIONS(40**2, ratio)
    )
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", 40**2)
    monkeypatch.setattr(Flux2ImageProcessor, "check_image_input", staticmethod(lambda image: image))


@pytest.fixture(autouse=True)
def stock_qwen_with_token_types(monkeypatch):
    """Stock pipelines drop them. Ours calls the model inside this one, so it is not helped by this."""
    kind = transformers.Qwen2_5_VLForConditionalGeneration

    def forward(self, *, input_ids, forward=kind.forward, **inputs):
        inputs["mm_token_type_ids"] = (input_ids == self.config.image_token_id).long()
        return forward(self, input_ids=input_ids, **inputs)

    monkeypatch.setattr(kind, "forward", forward)


def test_qwens_encoder_sees_the_source_with_its_rows_and_columns(make, monkeypatch):
    monkeypatch.setattr(qwen_image, "_SOURCE_AREA", 64**2)
    encoder = load_model(parse(make("sft", "qwen_edit"))).conditioner.encoder
    source = picture(0, (64, 64))
    (ours,) = encoder.encode([with_source("brighter", SourcePicture.of(source))])
    tokens = encoder.processor(
        text=[qwen_image._EDIT_TEMPLATE.format("", "brighter")], images=[source], return_tensors="pt"
    )
    direct = encoder.network.model(**tokens).last_hidden_state[0, 64:]
    del tokens["mm_token_type_ids"]
    assert_close(ours, direct)
    assert not torch.allclose(ours, encoder.network.model(**tokens).last_hidden_state[0, 64:], atol=1e-6)


@pytest.fixture
def editing(make):
    return lambda kind, family="kontext", **sections: with_sources(make(kind, family, **sections))


def edited(model, settings, source, prompt="brighter"):
    inputs = Inputs([with_source(prompt, SourcePicture.of(source))], size=Size(source.height, source.width))
    return generate(model, settings.model_copy(update={"eta": 0.0}), inputs, generators_for([0], "test"))


def edited_by(pipeline, source, **options):
    if "Qwen" in type(pipeline).__name__:
        options["negative_prompt"] = ""
    options |= {"height": source.height, "width": source.width, "generator": generators_for([0], "test")[0]}
    return pipeline(image=source, prompt="brighter", num_inference_steps=3, output_type="pt", **options).images


@pytest.mark.parametrize("size", [(16, 16), (8, 24), (24, 16)], ids=["square", "tall", "wide"])
@pytest.mark.parametrize("family", [*EDITORS, "qwen_edit_plus"])
def test_our_sampler_gives_the_stock_edit(make, built, family, size):
    config = parse(make("sft", family))
    model = load_model(config)
    source = picture(0, size)
    options = {"max_area": size[0] * size[1], "_auto_resize": False} if family == "kontext" else {}
    ours = edited(model, config.sample, source)
    assert_close(ours, edited_by(stock_pipeline(built(family)), source, **options), atol=5e-5, rtol=0)
    assert (ours - edited(model, config.sample, picture(1, size))).abs().max() > 2e-3


@pytest.mark.parametrize("size", [(1024, 1024), (600, 900), (3000, 1700)])
@pytest.mark.parametrize("family", EDITORS)
def test_a_source_gets_the_size_that_the_stock_pipeline_gives_it(make, built, monkeypatch, family, size):
    class Seen(Exception):
        pass

    def encode(image, generator):
        raise Seen(tuple(image.shape[-2:]))

    monkeypatch.setattr(qwen_image, "_SOURCE_AREA", 1024**2)
    monkeypatch.setattr(pipeline_qwenimage_edit, "calculate_dimensions", STOCK_DIMENSIONS)
    pipeline = stock_pipeline(built(family))
    pipeline._encode_vae_image = encode
    with pytest.raises(Seen) as seen:
        pipeline(image=picture(0, size), prompt="brighter")
    model = load_model(parse(make("sft", family, sample={"size": None})))
    assert model.source_size(Size(*size[::-1])) == seen.value.args[0]
    assert all(model.source_size(bucket) == bucket for bucket in buckets_for(model).sizes)


@pytest.mark.parametrize(
    ("family", "trainer"), pairs(EDITORS, ["ddpo", "reward_backprop", "nft", "dpo", "sft", "branch", "critic"])
)
def test_each_trainer_resumes_exactly_and_exports_our_edit(editing, built, family, trainer):
    sample = {"guidance_scale": 2.5, "steps": 2}
    raw = editing(trainer, family, sample=sample, train={"max_steps": 2, "batch_size": 2, "lr": 0.05})
    if "rewards" in raw["trainer"]:
        raw["trainer"]["rewards"] = [{"type": "tests.plugins:redder"}]
        raw["watch"] = False
    if trainer in ("nft", "branch"):
        raw["trainer"] |= {"samples_per_epoch": 4, "group_size": 2}
    if trainer == "ddpo":  # which remembers each prompt's rewards
        raw["trainer"] |= {"samples_per_epoch": 2, "per_prompt_stats": {"min_count": 2}}
    train(raw, train={"max_steps": 1})
    run = train(raw, resume=True)
    assert_same_run(run, train(raw, output_dir="unbroken"))

    (source := picture(9)).save("source.png")
    prompt = "say what to change"
    after = edited(*open_model(run), source, prompt)
    assert (after - edited(load_model(parse(raw)), parse(raw).sample, source, prompt)).abs().max() > 0.005
    assert_same_image(after, drawn_by_the_card(run / "export", Path(built(family))))


def test_whole_weights_export_as_a_stock_editing_pipeline(editing):
    run = train(editing("sft", "qwen_edit", unet={"lora": None}, train={"max_steps": 1}))
    assert_same_image(edited(*open_model(run), picture(9)), edited_by(stock_pipeline(run / "export"), picture(9)))


@pytest.mark.parametrize("family", EDITORS)
def test_the_critics_features_are_of_the_result_and_not_of_its_source(make, family):
    model = load_model(parse(make("sft", family)))
    x = torch.randn(1, *model.latent_shape)
    changed = x.clone()
    changed[..., -1, -1] += 5
    condition = model.condition(Inputs([with_source("brighter", SourcePicture.of(picture(0)))]))
    maps = []
    model.denoiser.early_blocks[0].register_forward_hook(
        lambda _block, _inputs, output: maps.append(model.denoiser.feature_map(output, x, condition))
    )
    for own in (x, changed):
        model.own_forward(own, torch.tensor([500.0]), condition)
    change = (maps[1] - maps[0]).norm(dim=1).flatten()
    assert change.argmax() == len(change) - 1


def same_picture_twice(layout):
    """The `data` section for four wide results, each of which is its own source."""
    Path("results").mkdir()
    Path("sources").mkdir()
    members = {}
    for index in range(4):
        image = picture(index, (48, 24))
        image.save(f"results/{index}.png")
        image.save(f"sources/{index}.bmp")
        members |= {f"{index}.png": saved(image), f"{index}.source.png": saved(image), f"{index}.txt": b"keep"}
    if layout == "shard":
        write_tar("edits.tar", members)
        return {"type": "webdataset", "urls": "edits.tar"}
    if layout == "folder":
        return {"type": "folder", "path": "results", "source_path": "sources", "caption": "keep"}
    rows = "".join(f"{index}.png,keep,..\\sources\\{index}.bmp\r\n" for index in range(4))
    Path("results/metadata.csv").write_text("File Name,Text,Source\r\n" + rows, encoding="utf-8-sig")
    return {"type": "folder", "path": "results"}


@pytest.mark.parametrize("family", ["kontext", "klein"])
@pytest.mark.parametrize("layout", ["column", "folder", "shard"])
def test_a_source_gets_the_crop_and_the_flip_of_its_result(make, family, layout):
    random = [{"type": "RandomCrop", "size": 16}, {"type": "RandomHorizontalFlip"}]
    raw = make("sft", family) | {"data": same_picture_twice(layout) | {"preprocessing": random}}
    inputs = first_batch(build(raw).trainer).images.inputs
    assert_close(source_images(inputs.prompts), inputs.images)
    assert len({image.sum().item() for image in inputs.images}) == 4


def test_sources_go_through_buckets_and_the_latent_cache(make, monkeypatch):
    raw = make("sft", "qwen_edit") | {"data": same_picture_twice("folder") | {"buckets": True, "cache_dir": "cache"}}
    cold = train(raw, output_dir="cold")
    trainer = build(raw).trainer
    with monkeypatch.context() as patched:
        patched.setattr(trainer.model.codec, "encode", None)
        batch = first_batch(trainer)
        trainer.loss(batch)
    height, width = batch.images.inputs.size
    assert source_images(batch.images.inputs.prompts).shape[2:] == (height, width)
    assert width > height
    assert_same_run(cold, train(raw, output_dir="warm"))

    picture(7, (48, 24)).save("sources/0.bmp")
    with pytest.raises(InputError, match="the pictures changed"):
        train(raw, output_dir="warm", resume=True, train={"max_steps": 4})
    with pytest.raises(AssertionError):
        assert_same_run(cold, train(raw, output_dir="other"))


@pytest.mark.parametrize("family", ["kontext", "klein"])
@pytest.mark.parametrize("trainer", ["sft", "dpo", "critic"])
def test_a_missing_source_is_named_by_its_row(editing, trainer, family):
    raw = editing(trainer, family)
    Path("edits/2-source.png").unlink()
    with pytest.raises(InputError, match=r"metadata.jsonl, line 3: its source 2-source.png does not exist"):
        build(raw)


def test_data_that_does_not_fit_the_model_is_refused(make, editing):
    with pytest.raises(InputError, match="this model edits"):
        build(make("sft", "kontext"))
    with pytest.raises(InputError, match="this model edits"):
        build(make("critic", "kontext"))
    with pytest.raises(InputError, match="source_path has no effect"):
        build(make("sft", "flux", data={"source_path": "."}))
    with pytest.raises(InputError, match="a source picture is needed"):
        build(make("critic", "klein", trainer={"rewards": [{"type": "tests.plugins:redder"}]}))
    data = same_picture_twice("folder")
    Path("sources/2.bmp").unlink()
    with pytest.raises(InputError, match=r"2.png: needs one source of its name in sources, which has 0"):
        build(make("sft", "kontext") | {"data": data})
    write_tar("edits.tar", {"7.png": saved(picture(0)), "7.txt": b"keep"})
    with pytest.raises(InputError, match=r"edits.tar: 7: needs a KEY.source.png"):
        build(make("sft", "kontext") | {"data": {"type": "webdataset", "urls": "edits.tar"}})


@pytest.mark.parametrize("trainer", ["sft", "dpo", "critic"])
def test_a_single_file_that_was_taken_for_flux_refuses_sources(make, built, monkeypatch, trainer):
    shutil.copy(f"{built('flux')}/transformer/diffusion_pytorch_model.safetensors", "model.safetensors")
    monkeypatch.setattr("diffusion_rl.models.loading.guess_configs", lambda _file: built("flux"))
    raw = make(trainer, "flux", model={"pretrained": "model.safetensors"})
    assert not build(raw).trainer.model.edits
    edits = with_sources(raw)
    with pytest.raises(InputError, match=r"If it is .*Kontext-dev, set model\.config"):
        build(edits)
    edits["model"]["config"] = built("kontext")
    assert build(edits).trainer.model.edits


def test_a_column_that_says_where_a_prompt_came_from_does_not_make_klein_edit(make):
    Path("prompts.csv").write_text("prompt,source\na cat,flickr\na dog,https://example.com/dog.jpg\n")
    raw = make("critic", "klein") | {"data": {"type": "prompts", "source": "prompts.csv"}}
    assert not build(raw).trainer.model.edits


def test_the_same_words_for_two_pictures_are_two_prompts_and_rewards_get_plain_text(editing):
    plugins.seen.clear()
    trainer = build(editing("critic", trainer={"rewards": [{"type": "tests.plugins:redder"}]})).trainer
    first_batch(trainer)
    assert len(trainer.taste.critic.prompts) == 4
    sources, prompts = plugins.seen[-1]
    assert {"brighter": 1}[prompts[0]] == 1
    assert any(torch.equal(sources[0], pil_to_tensor(picture(index)) / 255) for index in range(4))


def test_similarity_is_highest_for_a_results_own_source(built):
    prompts = [with_source("keep", SourcePicture.of(picture(index))) for index in range(2)]
    reward = Similarity(SimilarityConfig(type="similarity", to_source=True, model=built("classifier")))
    sources = source_images(prompts)
    assert_close(reward(sources, prompts), torch.ones(2))
    assert (reward(sources.flip(0), prompts) < 0.99).all()


def test_a_judge_sees_the_source_and_then_the_result():
    seen = []

    def answer(_request, body):
        seen.extend(part["image_url"]["url"] for part in json.loads(body)["messages"][0]["content"][:-1])
        return 200, json.dumps({"choices": [{"message": {"content": "3"}}]}).encode()

    with serve(answer) as url:
        vlm = {"type": "openai", "url": url, "model": "any"}
        judge = Judge(JudgeConfig(type="judge", question="Mark it.", scale=4, show_source=True, vlm=vlm))
        black = SourcePicture.of(Image.new("RGB", (16, 16)))
        assert judge(torch.ones(1, 3, 16, 16), [with_source("whiter", black)]) == [0.75]
    assert [np.asarray(Image.open(urlopen(url))).mean().round() for url in seen] == [0, 255]


@pytest.mark.parametrize("publish", [False, True])
def test_previews_show_sources_and_the_card_does_only_if_asked(editing, publish):
    sample = {"previews": 2, "publish_sources": publish, "preview_prompts": ["darker"]}
    run = train(editing("sft", "klein", sample=sample, train={"max_steps": 1}))
    sources = {picture(index).tobytes() for index in range(4)}
    for shown in read_samples(sorted((run / "samples").glob("*.png"))[0]):
        assert shown.prompt == "darker"
        assert shown.source.resize((16, 16), Image.Resampling.NEAREST).tobytes() in sources
    assert ">Source" in (run / "report.html").read_text()

    assert main(["export", str(run), "--output", "again"]) == 0
    for export in (run / "export", Path("again")):
        assert len(list(export.glob("*.png"))) == (2 if publish else 0)
        assert "image=source" in (export / "README.md").read_text()
    for path in (run / "export").glob("*.png"):
        assert Image.open(path).tobytes() == Image.open(Path("again", path.name)).tobytes()


def test_a_run_with_stages_publishes_no_edit(editing):
    raw = editing("sft", sample={"previews": 2}, train={"max_steps": 1})
    trainer = raw.pop("trainer")
    run = train(raw | {"stages": [{"name": name, "trainer": trainer} for name in ("first", "second")]})
    assert len(read_samples(run / "samples/before-after.png", "source")) == 2
    assert not list((run / "export").glob("*.png"))


def test_sample_edits_a_picture_in_its_own_shape(editing, capsys):
    run = train(editing("sft", train={"max_steps": 1}))
    picture(5, (64, 32)).save("wide.png")
    assert main(["sample", str(run), "--image", "wide.png", "--prompt", "darker", "--output", "out"]) == 0
    result = Image.open("out/0001-000.png")
    assert result.width > result.height
    assert main(["sample", str(run), "--prompt", "darker", "--output", "out"]) == 2
    assert "give --image and --prompt" in capsys.readouterr().err


def test_the_budget_the_watch_and_evaluation_draw_each_prompt_with_its_source(editing, built):
    plugins.seen.clear()
    trainer = {"rewards": [{"type": "tests.plugins:redder"}], "drift_budget": 0.5}
    evaluate = {"prompts": ["darker"], "samples": 4, "metrics": []}
    run = train(editing("branch", trainer=trainer, evaluate=evaluate, sample={"previews": 2}, train={"max_steps": 1}))
    assert {prompt for _, prompts in plugins.seen for prompt in prompts} == {"brighter", "darker"}
    assert column(run, "watch/drift")[-1] > 0
    assert main(["evaluate", "--run", str(run / "export"), "--features", built("classifier"), "--samples", "4"]) == 0
