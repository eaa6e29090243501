"""The watch: its measures, its warnings, and the checkpoint that it keeps."""

from pathlib import Path

import pytest
import torch

import diffusion_rl
from diffusion_rl import InputError, RunError
from diffusion_rl.cli import main
from diffusion_rl.config.stage import merge
from diffusion_rl.evaluation import probe
from diffusion_rl.functional import pictures
from diffusion_rl.models.weights.delta import trained_weights
from diffusion_rl.runs.checkpoints import Checkpoints
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.history import History
from diffusion_rl.runs.results import result_checkpoint
from diffusion_rl.training import looks
from diffusion_rl.training.looks import Looks, watch_interval
from diffusion_rl.training.timetable import Timetable
from tests.support.helpers import assert_same, build, column, exported_step, parse, train, weights, write_config

HOSTILE = "a <b>dog</b>"


def smooth_picture(source):
    coarse = torch.rand(1, 3, 3, 3, generator=source)
    return 0.2 + 0.4 * torch.nn.functional.interpolate(coarse, 16, mode="bilinear")[0]


DAMAGE = {
    "blank": lambda image, source: 0.5 + 0.1 * image,
    "alike": lambda image, source: smooth_picture(torch.Generator().manual_seed(0)),
    "noise": lambda image, source: image + 0.3 * torch.randn(image.shape, generator=source),
}


@pytest.fixture
def staged(make, monkeypatch):
    """A run whose pictures get brighter at each step, while those of one prompt are damaged from step `first`."""

    def prepare(damage, first=3, only_in_the_wide_look=False):
        now = {"step": 0, "is_wide": False}

        def noting(method, is_wide):
            def noted(looks, *arguments):
                now.update(step=arguments[is_wide], is_wide=is_wide)
                result = method(looks, *arguments)
                now["step"] = 0
                return result

            return noted

        def drawn(model, settings, inputs, generators):
            has_trained = any(weight.any() for name, weight in trained_weights(model).items() if "lora_B" in name)
            step = now["step"] if has_trained else 0
            is_damaged = damage and step >= first and now["is_wide"] >= only_in_the_wide_look
            images = []
            for prompt, source in zip(inputs.prompts, generators, strict=True):
                image = smooth_picture(source)
                if damage == "lost":  # each prompt has its own colour
                    shown = "a cat" if is_damaged and prompt == HOSTILE else prompt
                    image = image + 0.3 * torch.tensor([shown == own for own in ("a cat", "a cow", HOSTILE)]).view(
                        3, 1, 1
                    )
                elif is_damaged and prompt == HOSTILE:
                    image = DAMAGE[damage](image, source)
                images.append(image + 0.05 * step * (damage != "lost"))
            return torch.stack(images)

        monkeypatch.setattr(Looks, "look", noting(Looks.look, False))
        monkeypatch.setattr(Looks, "look_widely", noting(Looks.look_widely, True))
        monkeypatch.setattr(probe, "generate", drawn)
        prompts = ["a cat", "a cow", "a hen", HOSTILE]
        watch = {"every_steps": 1, "seeds": 8}
        return make("ddpo", data={"prompts": prompts}, watch=watch, train={"max_steps": 4})

    return prepare


def test_the_measures_of_known_pictures():
    noise = torch.randn(16, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    ramp = torch.linspace(0, 1, 64).expand(1, 3, 64, 64)
    assert pictures.grain(noise).tolist() == pytest.approx([1] * 16, abs=0.05)
    assert pictures.grain(ramp) < 0.01
    assert float(pictures.contrast(ramp)) == pytest.approx(12**-0.5, abs=0.01)
    blue = torch.tensor([0.0, 0.0, 1.0]).view(3, 1, 1)
    assert float(pictures.contrast(ramp * blue)) == pytest.approx(12**-0.5, abs=0.01)
    assert pictures.variety(0.25 * noise[None] + 3, noise[None]) == pytest.approx(0.25)


@pytest.mark.parametrize(("damage", "words"), [("blank", "blank"), ("alike", "variety"), ("noise", "noise")])
def test_one_damaged_prompt_is_named_while_the_mean_looks_well(staged, caplog, damage, words):
    run = train(staged(damage))
    assert column(run, "watch/variety")[-1] > 0.8
    assert column(run, "watch/reward_gain")[-1] > 0.15
    assert column(run, "watch/collapsed_prompts") == [0, 0, 0, 1, 1]
    (warning,) = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert f'at step 3 the pictures of "{HOSTILE}"' in warning
    assert words in warning

    page = (run / "report.html").read_text()
    assert page.count('class="collapsed"') == 1
    assert "a &lt;b&gt;dog&lt;/b&gt;" in page
    assert HOSTILE not in page
    choice = "The last step, 4, has 1 collapsed prompt, so the export is the model of step 2."
    assert exported_step(run) == 2
    assert choice in caplog.text
    assert choice in (run / "export/README.md").read_text()
    assert "after step 2 (gain +0.1000" in caplog.text


def test_the_best_step_that_has_not_collapsed_is_kept_and_can_be_exported(staged, tmp_path):
    raw = merge(staged("blank"), {"train": {"keep_checkpoints": 1}})
    assert main(["export", str(train(raw)), "--output", "best/export", "--step", "best"]) == 0
    assert exported_step(tmp_path / "best") == 2


def test_export_best_needs_no_evaluation(staged):
    assert exported_step(train(staged("blank"), train={"export_best": True})) == 2


def test_an_evaluation_never_makes_a_collapsed_step_the_best(staged, caplog):
    evaluate = {"samples": 4, "metrics": [], "every_steps": 1}
    run = train(staged("blank"), evaluate=evaluate, train={"export_best": True})
    assert max(column(run, "eval/reward")) == column(run, "eval/reward")[4]
    assert exported_step(run) == 2
    assert "after step 2 (gain +0.1000" in caplog.text


def test_a_collapsed_step_is_exported_only_when_asked_for_and_its_card_says_so(staged):
    run = train(raw := staged("blank"))
    assert main(["export", str(run), "--output", "default/export"]) == 0
    assert exported_step("default") == 2
    assert main(["export", str(run), "--output", "named/export", "--step", "4"]) == 0
    last = train(raw, output_dir="last", train={"export_best": False})
    for folder in ("named", last):
        assert exported_step(folder) == 4
        assert "Step 4 has 1 collapsed prompt" in Path(folder, "export/README.md").read_text()


def test_with_no_sound_step_the_run_fails_and_exports_nothing(staged, capsys):
    assert main(["train", "--config", write_config(staged("blank", first=1))]) == 1
    assert "trainer.drift_budget" in capsys.readouterr().err
    assert not Path("run/export").exists()
    assert "<td>failed</td>" in Path("run/report.html").read_text()
    for flags in ([], ["--step", "best"]):
        assert main(["export", "run", "--output", "out", *flags]) == 2


def test_a_collapse_that_only_the_wide_look_finds_is_not_exported(staged, monkeypatch):
    monkeypatch.setattr(looks, "_WIDE_SHARE_OF_TIME", 100)
    run = train(staged("blank", only_in_the_wide_look=True))
    assert column(run, "watch/collapsed_prompts") == [0] * 5
    assert column(run, "wide/collapsed_prompts") == [1, 1, 0]
    assert column(run, "wide/images") == [4 * 32] * 3
    assert exported_step(run) == 2
    assert result_checkpoint(run).step == 2


def test_a_healthy_run_raises_no_alarm(staged, caplog):
    run = train(staged(None))
    assert column(run, "watch/reward_gain") == pytest.approx([0, 0.05, 0.1, 0.15, 0.2], abs=1e-6)
    assert not [alarm for alarm in History(RunFolder(run)).summary().alarms if "drifted further" not in alarm]
    assert "WARNING" not in caplog.text


def test_a_reward_that_clearly_falls_is_never_exported_unasked_however_little_the_pictures_move(staged):
    darkness = {"type": "tests.plugins:brightness", "options": {"scale": -1}}
    run = train(staged(None), trainer={"rewards": [darkness]}, train={"export_best": False})
    assert "the reward has fallen by 0.2 " in History(RunFolder(run)).summary().alarms[0]
    with pytest.raises(RunError, match="the last step, 1, has a clearly lower reward than the start"):
        train(staged(None), output_dir="short", trainer={"rewards": [darkness]}, train={"max_steps": 1})
    assert column("short", "watch/drift")[-1] < 0.5
    assert not Path("short/export").exists()


def test_a_prompt_that_comes_to_draw_anothers_pictures_is_lost(staged, caplog):
    run = train(staged("lost"), train={"export_best": False})
    assert column(run, "watch/collapsed_prompts") == [0, 0, 0, 1, 1]
    assert f'"{HOSTILE}" have lost their prompt, and look like those of "a cat"' in caplog.text


def test_a_few_seeds_that_are_alike_by_chance_are_no_collapse(staged, monkeypatch):
    raw, draw = staged("alike"), probe.Probe.draw

    def alike_on_the_watchs_own_seeds(self, *arguments):
        with monkeypatch.context() as patch:
            if self.key[-1] != "watch":
                patch.setitem(DAMAGE, "alike", lambda image, source: image)
            return draw(self, *arguments)

    monkeypatch.setattr(probe.Probe, "draw", alike_on_the_watchs_own_seeds)
    run = train(raw)
    assert column(run, "watch/variety")[-1] < 0.9
    assert column(run, "watch/collapsed_prompts") == [0] * 5
    assert exported_step(run) == 4


def test_steps_are_ranked_by_the_normalised_sum_that_was_trained(staged):
    large = {"type": "tests.plugins:brightness", "name": "dark", "options": {"scale": -1000}}
    small = {"type": "tests.plugins:brightness", "weight": 3}
    evaluate = {"samples": 8, "metrics": []}
    run = train(staged(None), trainer={"rewards": [large, small], "normalize_rewards": True}, evaluate=evaluate)
    assert exported_step(run) == 4
    assert column(run, "watch/reward_gain/dark")[-1] == pytest.approx(-200, rel=1e-3)
    assert min(column(run, f"{source}/reward_gain/normalized_sum")[-1] for source in ("watch", "eval")) > 0
    assert "The model is better at dark + brightness" in (run / "report.html").read_text()


def test_a_watched_reward_that_falls_as_the_trained_one_rises_is_named(staged, caplog):
    def darkness(images, prompts):
        return -images.square().mean((1, 2, 3))

    def glare(images, prompts):
        return images.amax((1, 2, 3))

    run = diffusion_rl.train(merge(staged(None), {"watch": {"rewards": [darkness, glare]}})).parent
    assert column(run, "watch/reward_gain/glare")[-1] == pytest.approx(0.2)
    assert 0 < column(run, "watch/reward_gain_stderr/darkness")[-1] < -column(run, "watch/reward_gain/darkness")[-1]
    (warning,) = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert "darkness has fallen" in warning
    assert "Reward glare: gain +0.2000" in (run / "report.html").read_text()


@pytest.mark.parametrize("kind", ["ddpo", "nft", "reward_backprop"])
def test_the_watch_is_on_by_default_and_changes_no_weight(make, kind):
    raw = make(kind, "pixel")
    watched = train(raw, output_dir="watched", watch=None)
    assert_same(weights(watched), weights(train(raw, watch=False)))
    assert list(RunFolder(watched).read_looks()) == [0, 2, 3]
    assert column(watched, "watch/drift")[-1] > 0


def test_a_trainer_with_no_rewards_refuses_the_watchs_keys(make):
    with pytest.raises(InputError, match=r"watch\.min_variety.*no rewards"):
        parse(make("sft", watch={"min_variety": 0.1}))
    with pytest.raises(InputError, match=r"watch\.seeds.*no rewards"):
        parse(make("dpo", watch={"seeds": 4}))


@pytest.mark.parametrize(("keep", "expected"), [(2, [4, 8]), ("all", [2, 4, 6, 8])])
def test_the_best_checkpoints_do_not_push_out_the_scheduled_ones(staged, keep, expected):
    settings = {"max_steps": 8, "save_every_steps": expected[0], "keep_checkpoints": keep}
    assert Checkpoints(train(staged(None), train=settings) / "checkpoints").steps() == expected


def test_the_watch_asks_the_reward_a_tenth_as_often_as_training_does(make):
    raw = make("ddpo", "pixel", sample={"steps": 50}, watch={"seeds": 4, "steps": 2})
    trainer = build(raw).trainer
    timetable = Timetable(trainer.config, trainer)
    assert watch_interval(Looks(trainer, timetable, None).watch, trainer, 1000) == 10


def test_the_watch_of_a_critic_looks_only_once_between_the_start_and_the_end(make):
    run = train(make("critic", "pixel", train={"max_steps": 24, "batch_size": 8}, watch={"seeds": 2, "steps": 2}))
    assert [row["step"] for row in RunFolder(run).read_metrics() if "watch/reward" in row] == [0, 12, 24]


def test_watched_rewards_need_their_own_names_and_no_secret_to_evaluate(make):
    secret = {"type": "tests.plugins:talkative", "options": {"api_key": "s3cr3t-value"}}
    with pytest.raises(InputError, match="own name"):
        parse(make("ddpo", watch={"rewards": [secret, secret]}))
    run = train(make("ddpo", "pixel", watch={"rewards": [secret]}, trainer={"drift_budget": 1}))
    assert main(["evaluate", "--run", str(run), "--metrics", "brightness", "--samples", "2"]) == 0
