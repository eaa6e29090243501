"""`diffusion-rl steer`, the rating page and the `similarity` reward."""

import os
from pathlib import Path

import pytest
import requests
import torch
import torch.nn.functional as F
import transformers

from diffusion_rl import InputError, RunError
from diffusion_rl.cli import main
from diffusion_rl.config.rewards import SimilarityConfig
from diffusion_rl.io.images import Size, to_pil
from diffusion_rl.rewards.collection import Rewards
from diffusion_rl.rewards.ratings.board import Board
from diffusion_rl.rewards.ratings.server import RatingServer
from diffusion_rl.rewards.ratings.store import RatingStore
from diffusion_rl.rewards.similarity import Similarity
from diffusion_rl.trainers import rated
from tests.support.helpers import (
    ROOT,
    column,
    exported_step,
    load_export,
    parse,
    picture,
    saved,
    train,
    tree,
    write_pictures,
)
from tests.support.rating import browser, running, send, wait_for_round
from tests.support.scoring import IMAGES

HOSTILE = "<img src=x onerror=alert(1)> a cat"
SHORT = ["trainer.first_scores=8", "trainer.samples_per_epoch=4", "trainer.updates_per_epoch=1", "sample.steps=2"]


def likes(run="run"):
    return [[rating.liked for rating in sent.ratings] for sent in RatingStore(Path(run, "ratings")).rounds]


@pytest.mark.long
def test_a_person_rates_reloads_is_cut_off_rates_again_and_finishes(built):
    command = ["steer", built("sd"), "--prompt", HOSTILE, "--output", "run", *(f"--set={key}" for key in SHORT)]
    with browser() as context:
        page = context.new_page()
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        with running(*command) as (process, first_address):
            page.goto(first_address)
            pictures = wait_for_round(page)
            assert page.locator("figcaption").first.inner_text() == HOSTILE
            pictures.nth(1).click()
            pictures.nth(3).dblclick()
            pictures.nth(2).click()
            page.click("#undo")
            page.reload()
            wait_for_round(page)
            send(page, lambda page: page.dblclick("#send"))
            assert likes() == [[False, True, False, True]]

            wait_for_round(page)
            for key in ("ArrowRight", "ArrowRight", "e", "Escape", "Space"):
                page.keyboard.press(key)
            send(page, lambda page: page.keyboard.press("Enter"))
            page.wait_for_selector("text=it picks yours")
            process.kill()
            page.wait_for_selector("text=The run does not answer")

        with running("resume", "run") as (process, address):
            page.goto(address)
            wait_for_round(page)
            send(page, lambda page: page.click("#skip"))
            wait_for_round(page).first.click()
            page.click("#finish")
            page.wait_for_selector("text=Your model is ready")
            assert process.wait(60) == 0

    assert likes() == [[False, True, False, True], [False, True, False, False], [], [True, False, False, False]]
    assert len({path.read_bytes() for path in Path("run/ratings").rglob("*.png")}) == 12
    assert column("run", "critic/scores")[-1] == 12
    assert all(url.startswith((first_address, address)) for url in requested)
    token = address.split("/")[3].encode()
    assert not [path for path in Path("run").rglob("*") if path.is_file() and token in path.read_bytes()]
    assert load_export(built("sd"), Path("run/export")).get_active_adapters()
    assert Path("run/samples/before-after.png").exists()


@pytest.fixture
def page(tmp_path):
    """A served board with one open round of two pictures."""
    board = Board(RatingStore(tmp_path / "run/ratings"), tmp_path / "run/samples", 8)
    board.open_round(lambda _: ["a", "b"]).pictures += [saved(picture(0)), saved(picture(1))]
    server = RatingServer(board, "run", 0)
    with requests.Session() as session:
        session.trust_env = False
        yield session, server.address
    server.close()


def test_requests_without_the_token_from_elsewhere_or_for_other_files_are_refused(page):
    session, address = page
    root = address.rsplit("/", 2)[0]
    Path("secret.txt").write_text("secret")
    assert session.get(address + "rounds/0/1.png").content == saved(picture(1))
    for path in ("/", "/state", "/wrong/state", "/static/page.js", "/%E2%82%AC/"):
        assert session.get(root + path).status_code == 403
    assert session.get(address, headers={"Host": "example.org"}).status_code == 400
    assert session.post(address + "finish", headers={"Origin": "http://example.org"}).status_code == 403
    for path in ("static/%2e%2e/server.py", "previews/%2e%2e%2f%2e%2e%2fsecret.txt", "rounds/0/2.png"):
        assert session.get(address + path).status_code == 404
    assert session.post(address + "rounds/0", data=b" " * 20_000).status_code == 413
    for body in ({"liked": [2]}, {"liked": "0"}, {}):
        assert session.post(address + "rounds/0", json=body).status_code == 400
    assert likes() == []


def test_a_round_is_saved_once_however_often_it_is_sent(page):
    session, address = page
    assert [session.post(address + "rounds/0", json={"liked": rows}).status_code for rows in ([1], [1], [0])] == [
        200,
        200,
        409,
    ]
    assert likes() == [[False, True]]


def test_a_round_that_cannot_be_saved_is_not_confirmed(page):
    session, address = page
    Path("run").write_text("in the way")
    assert session.post(address + "rounds/0", json={"liked": [1]}).status_code == 507
    os.remove("run")
    assert session.post(address + "rounds/0", json={"liked": [1]}).ok


@pytest.fixture
def rated_config(make):
    trainer = {"rewards": [{"type": "ratings"}], "first_scores": 4, "samples_per_epoch": 4}
    return make("critic", trainer=trainer, train={"max_steps": 99})


def test_a_run_trains_what_its_ratings_pay_for_and_then_waits(rated_config, monkeypatch, caplog):
    updates_at_each_wait = []

    def person(trainer):
        updates_at_each_wait.append(trainer.step)
        if len(updates_at_each_wait) % 2 == 0:
            trainer.board.send(min(trainer.board.open_rounds), [0])
        if len(updates_at_each_wait) == 5:
            trainer.board.finish()

    monkeypatch.setattr(rated.RatedTrainer, "_wait", person)
    monkeypatch.setattr(rated, "_SECONDS_TO_SHOW_THE_END", 0)
    run = train(rated_config)
    assert updates_at_each_wait == [0, 0, 2, 2, 4]
    assert "waiting for you" in caplog.text
    assert len(column(run, "loss")) == exported_step(run) == 6
    assert column(run, "watch/drift")[-1] > 0
    assert not column(run, "watch/reward")


def test_ratings_of_format_1_train_a_new_run_with_no_clicks_and_outlive_overwriting(rated_config):
    rewards = [{"type": "ratings", "source": str(ROOT / "tests/fixtures/ratings-1")}]
    run = train(rated_config, trainer={"rewards": rewards})
    before = tree(run / "ratings")
    assert likes() == [[True, False, False, False], [False, True, True, False]]
    train(rated_config, overwrite=True, trainer={"rewards": [{"type": "ratings", "ask": False}], "strength": 1})
    assert tree(run / "ratings") == before
    assert column(run, "critic/scores") == [8, 8, 8]
    with pytest.raises(RunError, match="nothing to learn"):
        train(rated_config, output_dir="empty", trainer={"rewards": [{"type": "ratings", "ask": False}]})


def test_only_the_critic_asks_a_person(make):
    ratings = {"rewards": [{"type": "ratings"}]}
    for raw in (make("ddpo", trainer=ratings), make("critic", watch=ratings), make("critic", evaluate=ratings)):
        with pytest.raises(InputError, match="ratings"):
            parse(raw)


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


def test_steer_writes_a_config_that_trains(built, capsys):
    write_pictures("liked", 2)
    model = f"--set=trainer.rewards.0.model={built('classifier')}"
    short = [f"--set={key}" for key in (*SHORT, "train.epochs=1", "watch=false")]
    assert main(["steer", built("pixel"), "--liked", "liked", model, *short]) == 0
    (run,) = Path("runs").iterdir()
    assert f"Config: {run}/steer.json" in capsys.readouterr().err
    assert (run / "export/model_index.json").exists()
    assert main(["validate", str(run / "steer.json")]) == 0
    for arguments, message in [
        ([built("sd")], "give --prompt"),
        ([built("pixel"), "--disliked", "liked"], "needs --liked"),
        ([built("pixel"), "--output", str(run)], "already holds a run"),
    ]:
        assert main(["steer", *arguments]) == 2
        assert message in capsys.readouterr().err
