import json
import os
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch
import torch_fidelity
import torchvision
from PIL import Image
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
from torch_fidelity.metric_isc import isc_features_to_metric
from torch_fidelity.metric_kid import kid_features_to_metric
from torchmetrics.functional.image import learned_perceptual_image_patch_similarity
from torchvision.transforms.v2.functional import pil_to_tensor

from diffusion_rl import InputError
from diffusion_rl.cli import main
from diffusion_rl.evaluation.scores import Measurer
from diffusion_rl.functional import metrics
from diffusion_rl.io.images import to_pil
from tests import plugins
from tests.support.helpers import column, picture, train, write_pictures, write_shards

pytestmark = pytest.mark.long


@pytest.fixture
def features():
    torch.manual_seed(0)
    return torch.randn(200, 16).double() @ torch.randn(16, 16).double(), torch.randn(200, 16).double() + 0.5


@pytest.fixture
def evaluate(capsys, built):
    def run(*arguments, features=None):
        capsys.readouterr()
        extractor = [] if features is False else ["--features", features or built("classifier")]
        code, printed = main(["evaluate", "--json", *extractor, *map(str, arguments)]), capsys.readouterr()
        return json.loads(printed.out) if code == 0 else (code, printed.err)

    return run


def test_fid_matches_scipy_and_torch_fidelity(features):
    (m1, c1), (m2, c2) = ((x.numpy().mean(0), np.cov(x.numpy().T)) for x in features)
    ours = metrics.frechet_distance(*map(metrics.moments, features))
    assert ours == pytest.approx(((m1 - m2) ** 2).sum() + np.trace(c1 + c2 - 2 * scipy.linalg.sqrtm(c1 @ c2).real))
    assert [ours] == pytest.approx(
        [*fid_statistics_to_metric(*map(fid_features_to_statistics, features), False).values()]
    )


def test_kid_matches_a_plain_sum_and_torch_fidelity_on_the_same_subsets(features):
    source, expected = torch.Generator().manual_seed(0), []
    for _ in range(3):
        x, y = (part[torch.randperm(200, generator=source)[:20]] for part in features)
        within = sum((a[i] @ a[j] / 16 + 1) ** 3 for a in (x, y) for i in range(20) for j in range(20) if i != j)
        expected.append(float(within / 380 - sum((a @ b / 16 + 1) ** 3 for a in x for b in y) / 200))
        theirs = kid_features_to_metric(x, y, kid_subsets=1, kid_subset_size=20, verbose=False)
        assert theirs["kernel_inception_distance_mean"] == pytest.approx(expected[-1])
    ours = metrics.kernel_distance(*features, 3, 20, source.manual_seed(0))
    assert ours == pytest.approx((np.mean(expected), np.std(expected)))


def test_inception_score_matches_torch_fidelity(features):
    theirs = isc_features_to_metric(features[0], splits=1)["inception_score_mean"]
    assert metrics.inception_score(features[0], 1, torch.Generator())[0] == pytest.approx(theirs)


@pytest.mark.slow
def test_the_inception_path_matches_torch_fidelitys_own(evaluate, monkeypatch):
    with monkeypatch.context() as patch:  # only its constructor can make weights of the right shape
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        torch.save({}, "none.pth")
        network = FeatureExtractorInceptionV3("inception", ["2048"], "none.pth")
    torch.manual_seed(0)
    for weight in (x for x in network.parameters() if x.ndim > 1):
        torch.nn.init.kaiming_normal_(weight)
    torch.save(network.state_dict(), "inception.pth")
    write_pictures("real", 12, size=(40, 40)), write_pictures("fake", 12, first=12, size=(20, 20))
    ours = evaluate("--real", "real", "--fake", "fake", "--metrics", "fid,kid,is", features="inception.pth")
    options = {"fid": True, "kid": True, "isc": True, "isc_splits": 1, "kid_subset_size": 12, "kid_subsets": 1}
    # Its fp32 kernel is too coarse for a KID this small, so it is given the same features in float64.
    kernel = torch_fidelity.metric_kid.kernel_poly
    monkeypatch.setattr(
        torch_fidelity.metric_kid, "kernel_poly", lambda x, y, **k: kernel(x.astype(float), y.astype(float), **k)
    )
    theirs = torch_fidelity.calculate_metrics(
        input1="fake", input2="real", cuda=False, feature_extractor_weights_path="inception.pth", **options
    )
    names = ["frechet_inception_distance", "kernel_inception_distance_mean", "inception_score_mean"]
    assert [ours["fid"], ours["kid_mean"], ours["is_mean"]] == pytest.approx([theirs[x] for x in names], rel=1e-4)


def test_small_sets_are_scored_with_a_warning_and_their_method(evaluate, caplog):
    write_pictures("real", 5), write_pictures("fake", 3, first=5, size=(20, 30))
    scores = evaluate("--real", "real", "--fake", "fake", "--metrics", "fid,kid,is,jpeg_compressibility")
    assert 0 < scores["fid"] < 1e3
    assert scores["is_mean"] > 1
    assert scores["reward/jpeg_compressibility"] < 0
    assert [scores[x] for x in ("real_samples", "fake_samples", "kid_subset_size", "seed")] == [5, 3, 3, 0]
    assert "cannot be compared with published FID" in scores["note"]
    assert "biased" in caplog.text
    assert evaluate("--real", "real", "--fake", "real")["fid"] == 0


def test_folders_shards_and_statistics_agree(evaluate):
    write_pictures("real", 6), write_pictures("fake", 6, first=6), write_shards([6])
    evaluate("--real", "real", "--save-stats", "real.npz")
    results = [evaluate("--real", real, "--fake", "fake") for real in ("real", "shards", "real.npz")]
    assert results[0] == results[1] == results[2]


def test_real_features_are_cached_by_content(evaluate, monkeypatch):
    write_pictures("real", 5), write_pictures("fake", 3, first=5)
    describe, seen = Measurer.measure, []
    monkeypatch.setattr(Measurer, "measure", lambda self, images: seen.append(len(images)) or describe(self, images))
    cold, warm = (evaluate("--real", "real", "--fake", "fake") for _ in range(2))
    picture(99).save("real/000.png")
    assert cold == warm != evaluate("--real", "real", "--fake", "fake")
    assert seen == [5, 3, 3, 5, 3]


def test_without_inception_the_alternatives_are_named(evaluate, pictures, monkeypatch):
    def offline(*_, **__):
        raise OSError("offline")

    monkeypatch.setenv("TORCH_HOME", "torch")
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    code, message = evaluate("--real", pictures, "--fake", pictures, features=False)
    assert code == 2
    assert "facebook/dinov2-small" in message


def test_lpips_matches_torchmetrics(evaluate, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "torch")
    os.makedirs("torch/hub/checkpoints")
    name = Path(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url).name
    torch.save(torchvision.models.squeezenet1_1().state_dict(), f"torch/hub/checkpoints/{name}")
    folders = write_pictures("real", 2, size=(32, 32)), write_pictures("fake", 2, first=2, size=(32, 32))
    ours = evaluate(
        "--real", "real", "--fake", "fake", "--metrics", "lpips", "--set", "lpips_net=squeeze", features=False
    )
    pairs = [torch.stack([pil_to_tensor(Image.open(x)) for x in sorted(f.glob("*.png"))]) / 127.5 - 1 for f in folders]
    assert ours["lpips"] == pytest.approx(float(learned_perceptual_image_patch_similarity(*pairs, "squeeze")), rel=1e-4)


def test_a_run_is_scored_as_it_was_in_training(make, built, evaluate):
    section = {"samples": 6, "features": built("classifier"), "prompts": ["held out"]}
    run = train(make("ddpo", evaluate=section, train={"ema": True}))
    scores = evaluate("--run", run, features=False)
    for name in ("fid", "kid_mean", "reward", "diversity", "drift"):
        assert scores[name] == pytest.approx(column(run, f"eval/{name}")[-1])
    assert column(run, "eval/drift")[0] == 0
    assert scores["start/reward"] == column(run, "eval/reward")[0]


def test_impossible_sizes_fail_before_training(make, built):
    raw = make("sft", "new", data={"splits": {"train": 0.9, "test": 0.1}}, evaluate={"features": built("classifier")})
    with pytest.raises(InputError, match="at least two held-out images"):
        train(raw)


def test_the_guard_stops_and_exports_the_best_model_within_the_limit(make, built):
    section = {"samples": 16, "every_steps": 1, "features": built("classifier"), "metrics": ["kid"]}
    raw = make("ddpo", "pixel", unet={"lora": None}, evaluate=section, watch=False, train={"max_steps": 5, "lr": 2e-3})
    free = train(raw, output_dir="free")
    drifts, rewards = column(free, "eval/kid_mean"), column(free, "eval/reward")
    last = drifts.index(max(drifts))
    run = train(raw, evaluate={"max_drift": 0.999 * max(drifts)}, train={"max_steps": 50})
    assert len(column(run, "loss")) == last > 1
    assert json.loads((run / "export/diffusion_rl.json").read_text())["step"] == np.argmax(rewards[:last])
    assert "passed its limit" in (run / "report.html").read_text()
    assert "it has the best held-out score" in (run / "report.html").read_text()


def test_the_report_is_one_file_in_which_text_stays_text(make):
    evil = '</pre><script src="//x">'
    trainer = {"rewards": [{"type": "tests.plugins:brightness", "name": evil}]}
    raw = make("ddpo", trainer=trainer, data={"prompts": [evil]}, sample={"previews": 2})
    (run := train(raw, evaluate={"samples": 2, "metrics": []})).joinpath("report.html").unlink()
    assert main(["report", "run"]) == 0
    page, tags, texts = HTMLParser(), [], []
    page.handle_starttag, page.handle_data = lambda *tag: tags.append(tag), texts.append
    page.feed((run / "report.html").read_text())
    assert {"img", "svg", "table"} <= dict(tags).keys()
    assert "script" not in dict(tags)
    assert all(value.startswith("data:") for _, pairs in tags for name, value in pairs if name in ("src", "href"))
    assert texts.count(evil) == 3  # above both previews, and in the table by prompt


def test_a_folder_is_scored_with_rewards_alone(evaluate):
    paths = sorted(write_pictures("fake", 5).glob("*.png"))
    values = [np.array(Image.open(path)).mean() / 255 for path in paths]
    scores = evaluate("--fake", "fake", "--reward", "tests.plugins:brightness", features=False)
    assert scores["reward/brightness"] == pytest.approx(np.mean(values))
    assert "fid" not in scores
    assert scores["reward_stderr/brightness"] == pytest.approx(scipy.stats.sem(values), rel=1e-4)
    alone = evaluate("--fake", write_pictures("one", 1), "--metrics", "jpeg_compressibility", features=False)
    assert alone["reward_stderr/jpeg_compressibility"] is None


def test_every_reward_has_a_gain_with_its_standard_error_and_only_those_asked_for_are_scored(three_stages, evaluate):
    plugins.seen.clear()
    scores = evaluate("--run", three_stages, "--reward", "tests.plugins:recorded", features=False)
    before, after = (images.double().mean((1, 2, 3)).numpy() for images, _ in plugins.seen[-2:])
    assert scores["reward_stderr/recorded"] == pytest.approx(scipy.stats.sem(after))
    assert scores["reward_gain/recorded"] == pytest.approx(np.mean(after - before))
    assert scores["reward_gain_stderr/recorded"] == pytest.approx(scipy.stats.sem(after - before))
    assert "reward" not in scores
    assert "reward/brightness" not in scores


def test_the_training_reward_is_imported_only_if_it_is_wanted(three_stages, evaluate):
    gone = ["--run", three_stages / "c", "--set", "trainer.rewards.0.type=gone:brightness"]
    assert evaluate(*gone, "--metrics", "kid")["drift"] == pytest.approx(column(three_stages / "c", "eval/drift")[-1])
    for asked in ([], ["--metrics", "kid,brightness"]):
        code, message = evaluate(*gone, *asked)
        assert code == 2
        assert "cannot import gone" in message


def test_a_run_against_real_pictures_scores_as_its_saved_images_do(three_stages, evaluate, pictures):
    plugins.seen.clear()
    scores = evaluate("--run", three_stages, "--real", pictures, "--reward", "tests.plugins:recorded")
    for label, (images, _) in zip(("start", "result"), plugins.seen[-2:], strict=True):
        os.mkdir(label)
        for index, image in enumerate(to_pil(images)):
            image.save(f"{label}/{index}.png")
        saved = evaluate("--real", pictures, "--fake", label)
        assert scores[f"{label}_against_real/fid"] == pytest.approx(saved["fid"], rel=0.02)
    assert scores["fid"] == scores["result_against_real/fid"] != pytest.approx(scores["start_against_real/fid"], 0.05)
    assert [scores[x] for x in ("against", "real_samples", "fake_samples")] == ["real images", 10, 4]


def test_an_export_scores_as_its_run_does_against_its_base_model(three_stages, evaluate, built, pictures):
    asked = ["--metrics", "kid,tests.plugins:brightness", "--samples", 4]
    of_the_run = evaluate("--run", three_stages / "a", *asked)
    of_the_export = evaluate("--run", three_stages / "a/export", *asked)
    names = ["drift", "reward/brightness", "reward_gain/brightness", "result_against_real/kid_mean"]
    assert [of_the_export[x] for x in names] == pytest.approx([of_the_run[x] for x in names], rel=1e-4)

    assert main(["export", str(three_stages), "--output", "moved", "--scale=1e-6", "--set=sample.previews=0"]) == 0
    assert evaluate("--run", "moved")["against"].startswith("the base model")
    shutil.rmtree("cache")  # as on another machine
    assert "--set model.pretrained" in evaluate("--run", "moved")[1]
    scores = evaluate("--run", "moved", "--set", f"model.pretrained={built('sd')}")
    assert scores["reward"] == pytest.approx(column(three_stages / "c", "eval/reward")[0], abs=1e-5)
    assert scores["against"].startswith("the base model")
    assert abs(scores["reward_gain"]) > 1e-4


def test_a_whole_export_is_scored_without_its_base_model(make, evaluate, pictures):
    raw = make("ddpo", "pixel", sample={"steps": 2}, train={"max_steps": 1}, evaluate={"samples": 2, "metrics": []})
    (train(raw) / "export").rename("moved")
    scores = evaluate("--run", "moved", features=False)
    assert scores["reward"] == pytest.approx(column("run", "eval/reward")[-1], abs=1e-5)
    assert scores["against"] == "nothing"
    assert "reward_gain" not in scores
    assert "no base model here" in evaluate("--run", "moved", "--metrics", "kid")[1]
    assert evaluate("--run", "moved", "--real", pictures)["fid"] > 0


def test_what_cannot_be_compared_is_refused(three_stages, evaluate, pictures):
    for arguments, message in [
        (["--fake", pictures], "needs --real to compare with, or a --reward"),
        (["--fake", pictures, "--metrics", "kid"], "so it needs --real"),
        (["--run", three_stages, "--fake", pictures], "give --real SRC --fake SRC"),
        (["--run", three_stages, "--real", "nowhere"], "no such folder"),
        (["--run", three_stages, "--real", pictures, "--metrics", "lpips"], "lpips needs pairs"),
        (["--run", three_stages, "--real", pictures, "--metrics", "brightness"], "--real has no effect"),
    ]:
        code, printed = evaluate(*arguments, features=False)
        assert code == 2
        assert message in printed
