import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from diffusion_rl import InputError, Inputs
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.parallel.launch import connect
from diffusion_rl.training.stage import StageRun
from tests.support.helpers import build, column, parse, train, weights, write_pictures

KEY = "tokens.text_encoder.<x>"


def token(placeholder="<x>", initializer="dog", **options):
    return {"placeholder": placeholder, "initializer": initializer, **options}


def test_all_new_vectors_move_and_nothing_else(make):
    raw = make("textual_inversion", trainer={"norm_decay": False}, train={"weight_decay": 0.1})
    run = StageRun(parse(raw).resolved_stages()[0], None, None, connect())
    networks, start = run.prepared.model.networks.values(), run.prepared.start[KEY]
    before = [x.clone() for network in networks for x in network.parameters()]
    run.run()
    assert_close([x for network in networks for x in network.parameters()], before, rtol=0, atol=0)
    assert list(weights("run")) == [KEY]
    assert len(start) == 3
    assert ((weights("run")[KEY] - start).abs().amax(1) > 1e-3).all()


def test_the_average_is_the_hand_computed_one(make):
    run = train(make("textual_inversion", train={"max_steps": 4, "export_every_steps": 1}))
    average, decays = weights(run, "start")[KEY], [1 - (1 + step) ** -0.8 for step in range(1, 5)]
    for snapshot, decay in zip(sorted((run / "snapshots").iterdir()), decays, strict=True):
        raw = load_file(snapshot / "raw/learned_embeds.safetensors")["<x>"]
        average = decay * average + (1 - decay) * raw
    assert_close(load_file(run / "export/learned_embeds.safetensors")["<x>"], average)
    assert column(run, "ema_decay") == pytest.approx(decays)
    assert not torch.allclose(average, raw)


def test_norms_are_pulled_to_the_target(make):
    run = train(make("textual_inversion", trainer={"norm_decay": {"target": 2}}, train={"lr_schedule": "constant"}))
    assert_close(weights(run)[KEY].norm(dim=1), torch.full((3,), 2.0))


def test_several_placeholders_get_a_file_each_and_load_again(make):
    (write_pictures("own", 2) / "000.txt").write_text("<A/b> and <c>")
    tokens = [token("<a/b>", "cat", vectors=2), token("<c>", vectors=1)]
    run = train(make("textual_inversion", data={"path": "own"}, trainer={"tokens": tokens, "templates": None}))
    files = sorted(map(str, (run / "export").glob("learned_embeds*")))
    assert [{k: len(x) for k, x in load_file(file).items()} for file in files] == [{"<a/b>": 2}, {"<c>": 1}]
    again = make("textual_inversion", model={"embeddings": files}, trainer={"tokens": [{"placeholder": "<c>"}]})
    assert_close(
        {k: x.detach() for k, x in build(again).parameters.items()},
        {"tokens.text_encoder.<c>": load_file(files[1])["<c>"]},
    )
    assert (
        build(make("ddpo", model={"embeddings": files})).trainer.model.text["text_encoder"].expand("<a/b>")
        == "<a/b> <a/b>_1"
    )


def test_an_initializer_for_a_loaded_placeholder_is_refused(make):
    save_file({"<x>": torch.ones(3, 8)}, "x.safetensors")
    with pytest.raises(InputError, match="already loaded, so its initializer has no effect"):
        train(make("textual_inversion", model={"embeddings": ["x.safetensors"]}))


def test_shuffle_and_dropout_act_in_training_only(make):
    trainer = build(make("textual_inversion", trainer={"vector_shuffle": True, "vector_dropout": 0.5})).trainer
    encoder, seen = trainer.model.text["text_encoder"], set()
    encoder.network.register_forward_pre_hook(lambda _, inputs: seen.update(map(tuple, inputs[0].tolist())))
    trainer.model.condition(Inputs(["<x>"] * 200), trainer.augmentation(generators_for(range(200))))
    assert len(seen) == 3 + 6 + 6
    assert encoder.expand("a <X>") == "a <x> <x>_1 <x>_2"


@pytest.mark.parametrize(
    ("family", "trainer", "message"),
    [
        ("sd", {"tokens": [token("cat")]}, "already a word"),
        ("sd", {"tokens": [token("ab"), token("abc")], "templates": None}, "clash"),
        ("sd", {"templates": None}, "no caption has the placeholder"),
        ("sd", {"tokens": [token("<X>")]}, "lower case"),
        ("sd", {"tokens": [{"placeholder": "<x>"}]}, "needs an initializer"),
        ("sd3", {}, "does not apply to a StableDiffusion3Pipeline"),
    ],
)
def test_bad_tokens_are_refused(make, family, trainer, message):
    with pytest.raises(InputError, match=message):
        train(make("textual_inversion", family, trainer=trainer))


def test_embedding_files_run_no_code(make):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    torch.save({"<y>": Trap()}, "trap.bin")
    torch.save({"<y>": torch.ones(8)}, "plain.bin")
    save_file({"<y>": torch.ones(9)}, "wide.safetensors")
    assert "tokens.text_encoder.<y>" in weights(train(make("sft", model={"embeddings": ["plain.bin"]})), "start")
    for file, message in {"trap.bin": "cannot load trap.bin", "wide.safetensors": "have 9 numbers"}.items():
        with pytest.raises(InputError, match=message):
            train(make("sft", model={"embeddings": [file]}), output_dir="other")
    assert not Path("sprung").exists()


def test_old_sdxl_configs_pool_at_the_end_of_the_text(make, editable):
    path = (folder := editable("sdxl")) / "text_encoder_2/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": 2}))
    old, new = (
        build(make("textual_inversion", "sdxl", model=x)).trainer.model for x in ({"pretrained": str(folder)}, {})
    )
    assert_close(old.condition(Inputs(["<x> cat"])), new.condition(Inputs(["<x> cat"])))


def test_a_prior_that_no_token_can_learn_from_is_refused(make):
    prior = {"prompt": "a dog", "path": "class", "images": 1}
    with pytest.raises(InputError, match=r"trainer\.prior has no effect"):
        train(make("textual_inversion", trainer={"prior": prior}))
    assert not Path("class").exists()


def test_sdxl_loads_its_own_embeddings(make):
    run = train(make("textual_inversion", "sdxl"))
    embeddings = ["run/export/learned_embeds.safetensors"]
    loaded = build(make("sft", "sdxl", model={"embeddings": embeddings})).start
    assert_close({name: x for name, x in loaded.items() if name.startswith("tokens.")}, weights(run, "average"))
