"""Starting, going on, going back and looking, from the command line and from Python."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from PIL import Image

import diffusion_rl
from diffusion_rl import InputError, load_config
from diffusion_rl.cli import main
from diffusion_rl.config.loading import overridden
from diffusion_rl.config.trainers import BranchConfig
from diffusion_rl.runs.checkpoints import Checkpoints
from diffusion_rl.runs.previews import read_samples
from tests import plugins
from tests.support.helpers import (
    ANY_STEP,
    ROOT,
    assert_same_run,
    build,
    column,
    train,
    tree,
    write_pictures,
)

pytestmark = pytest.mark.long

YAML = """
model: {pretrained: some/model}
data: {type: prompts, prompts: [no, a cat]}
trainer:
  type: ddpo
  rewards: [jpeg_compressibility]  # a bare name
train: {lr: 1e-4}
"""


def test_a_config_may_be_yaml_and_its_plan_says_what_trains(capsys):
    Path("mine.yaml").write_text(YAML)
    config = load_config("mine.yaml")
    assert (config.train.lr, config.data.prompts[0], config.trainer.rewards[0].quality) == (1e-4, "no", 95)
    assert main(["train", "mine.yaml", "--check"]) == 0
    assert "the whole weights, at a learning rate of 0.0001" in capsys.readouterr().out
    for text, message in [
        (YAML + "train: {}", "duplicate key"),
        ("a: &a [*a]", "nested deeper"),
        ("a: !!python/name:os.system", "tag"),
    ]:
        Path("bad.yaml").write_text(text)
        with pytest.raises(InputError, match=message):
            load_config("bad.yaml")


def test_every_starter_is_described(capsys):
    assert main(["starter", "--all"]) == 0
    described = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line[:1].isalpha()]
    assert sorted(described) == sorted(path.stem for path in (ROOT / "configs").glob("*.json") if path.stem != "schema")


def test_what_is_missing_is_reported_before_torch_is_imported():
    released = str(ROOT / "tests/fixtures/format-1/run")
    commands = [
        ["train", "rl_small"],
        ["train", "sft_lora"],
        ["resume", "nowhere"],
        ["resume", released, "--from", "7", "--output", "new"],
        ["export", released, "--step", "7", "--output", "out"],
        ["sample", "runs/a/b"],
        ["evaluate", "--run", "nowhere"],
        ["report", "nowhere"],
    ]
    code = (
        f"import sys; from diffusion_rl.cli import main; print({{main(x) for x in {commands}}}, 'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "{2} False\n"
    assert "--set model.pretrained=" in result.stderr


def test_a_run_that_changed_nothing_says_so(make, caplog):
    for kind in ("reward_backprop", "sft"):
        caplog.clear()
        train(make(kind, "pixel", output_dir=kind, sample={"previews": 1}, train={"lr": 1e-9}))
        assert "hardly changed. Try three times the train.lr" in caplog.text


def test_a_run_keeps_the_rate_that_it_had_by_default(make, monkeypatch):
    raw = make("branch", "pixel", train={"lr": None}, watch=False)
    with monkeypatch.context() as patch:
        patch.setattr(BranchConfig, "usual_lr", lambda *_: 3e-4)
        train(raw, train={"max_steps": 1})
    assert column(train(raw, resume=True), "lr") == [3e-4] * 3


def test_a_moved_run_is_resumed_from_another_folder(make, monkeypatch):
    raw = make("sft", "new", data={"path": str(write_pictures("own", 4))})
    unbroken = train(raw, output_dir="unbroken").resolve()
    train(raw, train={"max_steps": 1})
    os.mkdir("elsewhere")
    moved = Path(shutil.move("run", "elsewhere/moved")).resolve()
    monkeypatch.chdir("elsewhere")
    assert main(["resume", "moved", "--set", "train.max_steps=3"]) == 0
    assert_same_run(moved, unbroken)


def test_previewed_steps_are_kept_and_a_new_run_goes_on_from_one(make):
    run = train(
        make("ddpo", "pixel", sample={"previews": 1}, train={"max_steps": 10, "lr": 0.03, "export_best": False})
    )
    assert {2, 4, 6, 8, 10} <= set(Checkpoints(run / "checkpoints").steps())
    assert (run / "report.html").read_text().count("can be exported") >= 4
    assert "What the reward likes" in (run / "report.html").read_text()
    before = tree(run)
    assert main(["resume", "run", "--from", "6", "--output", "again"]) == 0
    assert_same_run("again", run)

    limit = column(run, "watch/drift")[1] / 4
    held = ["--set", f"trainer.drift_budget={limit}", "--set", "train.export_best=null"]
    assert main(["resume", "run", "--from", "6", "--output", "held", *held]) == 0
    assert max(column("held", "drift")) <= limit
    assert column("held", "watch/drift")[-1] < 2 * limit
    assert tree(run) == before


def levels(image):
    return np.asarray(image, int)


def test_one_grid_shows_steps_and_scales_and_the_folder_trains(three_stages, make, built):
    assert main(["sample", str(three_stages), "--count", "1", "--step", "1,2", "--scale", "-0.5,0,1"]) == 0
    drawn = [Image.open(f"samples/0001-{row:03}.png") for row in range(6)]
    assert drawn[3].info == {"prompt": "a <x>", "seed": "0", "number": "0", "step": "2", "scale": "-0.5"}
    assert main(["export", str(three_stages), "--output", "out", "--scale", "-0.5", "--set", "sample.previews=0"]) == 0
    for index, source in [(3, "out"), (4, three_stages / "b"), (5, three_stages)]:
        (alone,) = diffusion_rl.sample(source, "a <x>", count=1)
        assert np.abs(levels(alone) - levels(drawn[index])).max() <= 1
    assert np.abs(levels(drawn[3]) - levels(drawn[5])).max() > 5
    assert build(make("sft", data={"path": "samples"})).trainer.data.captions == ["a <x>"] * 6


def test_scale_0_of_a_new_lora_draws_as_its_base_model_does(three_stages, built):
    (base,) = diffusion_rl.sample(built("sd"), "a cat", count=1, overrides=["sample.steps=2"])
    for source in (three_stages / "a", three_stages / "a/export"):
        trained, start = diffusion_rl.sample(source, "a cat", count=1, scale=[1.5, 0])
        assert np.abs(levels(start) - levels(base)).max() <= 1 < np.abs(levels(trained) - levels(base)).max()


def test_each_of_several_rewards_has_its_gain_and_they_are_plotted_against_each_other(make, caplog):
    rewards = ["tests.plugins:brightness", {"type": "tests.plugins:redness", "weight": 2}]
    run = train(make("ddpo", "pixel", trainer={"rewards": rewards}))
    brightness, redness = (column(run, f"watch/reward_gain/{name}")[-1] for name in ("brightness", "redness"))
    assert column(run, "watch/reward_gain")[-1] == pytest.approx(brightness + 2 * redness)
    assert f"Reward redness: gain {redness:+.4f}" in caplog.text
    shutil.copytree(run, "other")
    assert main(["report", "run", "other"]) == 0
    assert "Gain in redness against gain in brightness" in Path("comparison.html").read_text()


def test_a_run_with_stages_is_shown_and_scored_against_its_base_model(three_stages, built):
    run = Path(shutil.copytree(three_stages, "run"))
    (base,) = diffusion_rl.sample(built("sd"), "a <x>", count=1, overrides=["sample.steps=2"])
    shown = read_samples(run / "export/before-after.png", "before")[0].image.resize((16, 16), Image.Resampling.NEAREST)
    assert np.abs(levels(shown) - levels(base)).max() <= 1
    assert "(before-after.png)" in (run / "export/README.md").read_text()
    assert "(before-after.png)" not in (run / "c/export/README.md").read_text()

    whole, exported = (
        diffusion_rl.evaluate(path, rewards=[plugins.redness], metrics="kid") for path in (run, run / "export")
    )
    assert whole["reward_gain/redness"] == pytest.approx(exported["reward_gain/redness"], abs=1e-5)
    assert whole["summary"].startswith("Against the base model, redness is")
    assert whole["summary"] in (run / "report.html").read_text()


def test_an_export_has_its_runs_figures_wherever_the_checkpoints_lie(three_stages):
    run = Path(shutil.copytree(three_stages, "run"))
    Path("latest").symlink_to(run / "c/checkpoints/step-00000002")
    plain, linked = (diffusion_rl.export(path, f"from-{path.name}") for path in (run, Path("latest")))
    Path("disk").mkdir()
    (run / "c/checkpoints").symlink_to((run / "c/checkpoints").rename("disk/moved").resolve())
    moved = diffusion_rl.export(run, "from-disk")
    assert "Reward on held-out seeds" in (linked / "README.md").read_text()
    assert (moved / "README.md").read_text() == (plain / "README.md").read_text()


def test_setting_one_key_keeps_the_trainers_defaults_for_the_others():
    config = load_config("critic_small", ["sample={}"])
    changed = overridden(config, ["sample.guidance_scale=3"], ["sample"], "sampling")
    assert (changed.sample.guidance_scale, changed.sample.steps, changed.sample.eta) == (3, 20, 0)


def test_a_resumed_run_that_leaves_out_its_rate_keeps_it(make):
    raw = make("sft", "new", train={"max_steps": 1, "lr": 0.002})
    train(raw)
    assert column(train(raw, resume=True, train={"max_steps": 2, "lr": None}), "lr") == [0.002, 0.002]


def test_messages_name_pythons_arguments(make, three_stages):
    train(make("sft", "new"))
    with pytest.raises(InputError, match="continue it with resume=True, replace it with overwrite=True"):
        train(make("sft", "new"))
    with pytest.raises(InputError, match=r"^step 7"):
        diffusion_rl.export(three_stages, "out", step=7)


def test_a_users_text_in_a_message_is_not_taken_for_a_flag(three_stages):
    with pytest.raises(InputError, match=r"^prompts: --seed looks like"):
        diffusion_rl.sample(three_stages, "a cat --seed 3")
    with pytest.raises(InputError, match=r"^cats--seed is not a run"):
        diffusion_rl.evaluate("cats--seed")
    with pytest.raises(InputError, match=r"^liked nowhere: this is not a folder"):
        diffusion_rl.steer(three_stages, liked="nowhere")


def test_a_run_is_evaluated_on_the_prompts_that_its_trainer_holds_out(three_stages):
    plugins.seen.clear()
    diffusion_rl.evaluate(three_stages / "b", rewards=[plugins.recorded], metrics=[], samples=2)
    prompts = [prompt for _, batch in plugins.seen for prompt in batch]
    assert prompts
    assert all("<x>" in prompt for prompt in prompts)


def test_it_all_works_in_a_notebook(make):
    raw = make("critic", "pixel", sample={"previews": 1}, train=ANY_STEP)
    cells = [
        f"import diffusion_rl\nconfig = {raw!r}",
        "def bright(images, prompts): return images.mean((1, 2, 3))\nconfig['trainer']['rewards'] = [bright]",
        "diffusion_rl.train(config)",
        "config['train']['max_steps'] = 4\ndiffusion_rl.train(config, resume=True)",
        "diffusion_rl.sample('run', count=1, step=[2, 4], scale=0.5)[0]",
        "print(diffusion_rl.evaluate('run', rewards=[bright], metrics=[], samples=2)['summary'])",
        "diffusion_rl.export('run', 'weak', step=2, scale=0.5)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, timeout=200).execute()
    assert "critic 3/3" in "".join(output.get("text", "") for output in notebook.cells[2].outputs)
    assert "image/png" in notebook.cells[4].outputs[-1].data
    assert "Against the starting model, the reward is" in notebook.cells[5].outputs[-1].text
    assert Path("weak/README.md").exists()


@pytest.mark.long
def test_in_a_notebook_the_steering_page_appears_in_the_cell(built):
    person = """
import logging, re, threading, time, requests
def end(address):
    session = requests.Session()
    session.trust_env = False
    while not session.post(address + "actions/finish", json={}).ok:
        time.sleep(0.1)
    global policy
    policy = session.get(address).headers["content-security-policy"]
def on_record(record):
    for address in re.findall("http://127.*", record.getMessage()):
        threading.Thread(target=end, args=(address,)).start()
    return True
logging.getLogger("diffusion_rl.page.server").addFilter(on_record)
"""
    cells = [person, f"import diffusion_rl\ndiffusion_rl.steer({built('pixel')!r}, output='run')", "print(policy)"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, timeout=200).execute()
    assert re.search(r"(?s)<iframe.*src=.*http://127\.0\.0\.1.*No LoRA was made", str(notebook.cells[1].outputs))
    assert "frame-ancestors *" in notebook.cells[2].outputs[0].text
