"""Scored pictures from clicks, folders, tables and earlier runs."""

import shutil
from pathlib import Path

import pytest
import torch
from torchvision.transforms.v2.functional import pil_to_tensor

import diffusion_rl
from diffusion_rl import InputError, RunError
from diffusion_rl.cli import main
from diffusion_rl.critic.imports import read_scores
from diffusion_rl.critic.store import Index, Rating, Store, rounds_of
from diffusion_rl.io.images import to_pil
from tests.support.helpers import (
    ROOT,
    assert_same,
    assert_same_run,
    build,
    column,
    exported_step,
    first_batch,
    parse,
    saved,
    steerable,
    train,
    tree,
    weights,
    write_pictures,
)

pytestmark = pytest.mark.long

NO_PAGE = {"type": "ratings", "ask": False}


def noise(count, level, seed=0):
    return (level + 0.1 * torch.randn(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))).clamp(0, 1)


def write(folder, images):
    Path(folder).mkdir(exist_ok=True)
    for number, image in enumerate(to_pil(images)):
        image.save(Path(folder, f"{number}.png"))
    return folder


def click(run, sign=1, rounds=2, rise=0.0):
    """Rounds in which the brightest quarter is liked, or the darkest. All grow brighter by `rise` a round."""
    for number in range(rounds):
        images = noise(16, 0.3 + rise * number, number)
        order = (sign * images.mean((1, 2, 3))).argsort(descending=True)
        ratings = [Rating(prompt="", liked=row in order[:4]) for row in range(16)]
        Store(Path(run, "ratings")).add(Index(ratings=ratings), list(map(saved, to_pil(images))))


def brightening(run):
    before, after = (diffusion_rl.sample(run, count=32, scale=scale) for scale in (0, 1))
    return (
        sum(
            float(pil_to_tensor(new).float().mean() - pil_to_tensor(old).float().mean())
            for old, new in zip(before, after, strict=True)
        )
        / 32
    )


@pytest.fixture
def unrewarded(make):
    return steerable(make, trainer={"rewards": []})


@pytest.fixture
def rated(make):
    return steerable(make, trainer={"rewards": [NO_PAGE], "rounds": None}, train={"lr_schedule": "constant"})


@pytest.mark.parametrize("sign", [1, -1])
def test_what_was_clicked_is_what_the_model_moves_towards(rated, sign):
    click("run", sign)
    run = train(rated, trainer={"strength": 9})
    other = "other"
    click(other, -sign)
    assert sign * (brightening(run) - brightening(train(rated, output_dir=other, trainer={"strength": 9}))) > 5
    assert not column(run, "reward/mean")


def test_a_rater_whose_standard_rises_is_learned(rated):
    click("run", rounds=8, rise=0.05)
    trainer = build(rated).trainer
    first_batch(trainer)
    assert trainer.taste.agreement > 0.85


@pytest.mark.parametrize(("key", "sign"), [("liked", 1), ("disliked", -1)])
def test_one_folder_is_compared_with_the_models_own_pictures(unrewarded, key, sign):
    run = train(unrewarded, trainer={key: write("bright", noise(6, 0.9))})
    assert sign * brightening(run) > 3
    assert [own.index.source for own in rounds_of(run)] == ["examples", "model", "model", "model"]


def test_a_table_of_stars_teaches_and_mixes_with_a_reward(make, unrewarded):
    write("rated", torch.cat([noise(6, 0.8), noise(6, 0.2)]))
    rows = [f"{number}.png,{'★★★★★' if number < 6 else '★☆☆☆☆'}" for number in range(12)]
    Path("rated/scores.csv").write_text("\n".join(["file_name,score", *rows]), "utf-8")
    assert brightening(train(unrewarded, trainer={"scores": "rated/scores.csv"})) > 3
    mixed = train(steerable(make), output_dir="mixed", trainer={"scores": "rated/scores.csv"})
    assert column(mixed, "critic/scores")[-1] == 12 + 48


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file_name,stars\n000.png,1", "needs the columns file_name and score"),
        ("file_name,score\n000.png,good\n001.png,1", '"good" is neither a number'),
        ("file_name,score\n000.png,nan\n001.png,1", '"nan" is neither a number'),
        ("file_name,score\n000.png,1\nlost.png,2", 'no picture "lost.png"'),
        ("file_name,score\n000.png,1\n001.png,1", "no two of its scores differ"),
    ],
)
def test_a_bad_table_is_refused_by_name(text, message):
    table = write_pictures("rated", 2) / "scores.csv"
    table.write_text(text)
    with pytest.raises(InputError, match=f"scores.csv.*{message}"):
        read_scores(table)


@pytest.mark.parametrize("kind", ["folder", "reward"])
def test_examples_may_move_but_not_change(make, built, kind):
    def config(folder):
        similarity = {"type": "similarity", "liked": folder, "model": built("classifier")}
        trainer = {"liked": folder} if kind == "folder" else {"rewards": [similarity]}
        return make("critic", "pixel", trainer=trainer, watch=False)

    write_pictures("liked", 2)
    train(config("liked"))
    Path("liked").rename("moved")
    assert exported_step(train(config("moved"), resume=True, train={"max_steps": 4})) == 4
    write_pictures("moved", 1, first=7)
    with pytest.raises(InputError, match=r"the pictures of .* changed"):
        train(config("moved"), resume=True, train={"max_steps": 5})
    Path("moved/x.png").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"x\.png is a link that leads nowhere"):
        train(config("moved"), output_dir="other")


def test_a_run_on_ratings_resumes_exactly_and_stays_finished(rated):
    click("run")
    shutil.copytree("run", "whole")
    train(rated, train={"max_steps": 3})
    for _ in range(2):
        train(rated, resume=True)
    assert_same_run("run", train(rated, output_dir="whole"))
    shutil.rmtree("run/ratings/round-0001")
    with pytest.raises(InputError, match="the ratings changed"):
        train(rated, resume=True)


def test_another_runs_ratings_count_although_its_pictures_are_the_same(rated):
    click("alice", 1)
    click("bob", -1)

    def of(source):
        return {"rewards": [{"type": "ratings", "source": source}]}

    alices = weights(train(rated, trainer=of("alice")))
    with pytest.raises(InputError, match="ratings' source changed"):
        train(rated, resume=True, trainer=of("bob"))
    replaced = weights(train(rated, overwrite=True, trainer=of("bob")))
    assert_same(replaced, weights(train(rated, output_dir="bobs", trainer=of("bob"))))
    assert any((replaced[name] != alices[name]).any() for name in alices)
    assert column(train(rated, output_dir="alice", trainer=of("bob")), "critic/scores")[-1] == 64
    shutil.rmtree("bob")
    with pytest.raises(InputError, match="bob does not exist"):
        train(rated, overwrite=True, trainer=of("bob"))
    assert exported_step(train(rated, resume=True, trainer=of("bob"), train={"max_steps": 9})) == 9


def test_ratings_of_format_1_train_with_no_clicks_and_outlive_overwriting(make):
    raw = make("critic", trainer={"rewards": [NO_PAGE], "rounds": None})
    shutil.copytree(ROOT / "tests/fixtures/ratings-1", "run/ratings")
    before = tree("run/ratings")
    train(raw)
    assert column(train(raw, overwrite=True, trainer={"strength": 1}), "critic/scores") == [8, 8, 8]
    assert tree("run/ratings") == before
    with pytest.raises(RunError, match="nothing to learn"):
        train(raw, output_dir="empty")


def test_with_clicks_a_second_reward_does_not_choose_the_step(rated):
    click("run", -1)
    rewards = [NO_PAGE, {"type": "tests.plugins:brightness", "weight": 0.1}]
    run = train(rated, trainer={"rewards": rewards, "strength": 9}, train={"export_best": True})
    assert column(run, "watch/reward_gain/brightness")[-1] < 0
    assert exported_step(run) == 8


def test_only_the_critic_asks_a_person(make):
    ratings = {"rewards": [{"type": "ratings"}]}
    for raw in (make("ddpo", trainer=ratings), make("critic", watch=ratings), make("critic", evaluate=ratings)):
        with pytest.raises(InputError, match="ratings"):
            parse(raw)


SHORT = [f"--set={key}" for key in ("trainer.first_scores=4", "trainer.samples_per_epoch=4", "train.max_steps=1")]
SHORT += [f"--set={key}" for key in ("sample.steps=2", "watch=false", "trainer.strength=1", "sample.previews=0")]


def test_steer_writes_a_config_that_belongs_to_its_folder_and_holds_no_secret(built, caplog):
    write_pictures("liked", 2)
    reward = '--set=trainer.rewards=[{"type": "tests.plugins:talkative", "options": {"api_key": "sk-hush-hush"}}]'
    assert main(["steer", built("pixel"), "--liked", "liked", "--set=trainer.rounds=0", reward, *SHORT]) == 0
    (run,) = Path("runs").iterdir()
    assert f"Config: {run}/steer.json" in caplog.text
    assert not [path for path, content in tree(run).items() if content and b"hush" in content]
    before = tree(run)
    shutil.copytree(run, "copy")
    assert main(["train", "copy/steer.json", "--resume", "--set=train.max_steps=2", reward]) == 0
    assert exported_step("copy") == 2
    assert tree(run) == before


def test_steer_takes_its_prompts_from_the_scores_and_refuses_what_it_cannot_use(built, capsys):
    table = write_pictures("rated", 4) / "scores.csv"
    table.write_text("file_name,score,prompt\n" + "".join(f"00{row}.png,{row},a cat\n" for row in range(4)))
    assert main(["steer", built("sd"), "--scores", str(table), "--output=run", "--set=trainer.rounds=0", *SHORT]) == 0
    assert diffusion_rl.load_config("run/steer.json").data.prompts == ["a cat"]
    for arguments, message in [
        ([built("sd"), "--liked", "rated"], "give --prompt"),
        ([built("pixel"), "--disliked", "lost"], "not a folder"),
        ([built("pixel"), "--output", "run"], "already holds a run"),
        ([built("pixel"), "--public-url", "example.org"], "must start with http"),
    ]:
        assert main(["steer", *arguments]) == 2
        assert message in capsys.readouterr().err


def test_a_trial_of_steer_needs_nobody_and_writes_nothing(built, capsys):
    assert main(["steer", built("sd"), "--trial", *SHORT, "--set=train.max_steps=3"]) == 0
    assert "peak memory" in capsys.readouterr().out
    assert not list(Path("runs").glob("*"))
