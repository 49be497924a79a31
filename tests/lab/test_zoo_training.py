import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import torch

from trojscan import TrojscanError, load_trigger
from trojscan.base.settings import Execution
from trojscan.lab.attacks import KINDS, MAPPINGS, draw_attack
from trojscan.lab.building import build_zoo, make_plan
from trojscan.lab.datasets import load_dataset
from trojscan.lab.training import draw_recipe, train


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_trigger_changes_images_within_range(kind, channels):
    images = torch.rand(4, channels, 20, 20)
    stamped = draw_attack(kind, "all_to_one", (channels, 20, 20), 5, np.random.default_rng(0)).stamp(images)
    assert (stamped != images).flatten(1).any(1).all()
    assert 0 <= stamped.min() <= stamped.max() <= 1 + 1e-6


@pytest.mark.parametrize(
    ("kind", "mapping"), [*(("patch", mapping) for mapping in MAPPINGS), ("clean_label", "all_to_one")]
)
def test_only_stamped_images_are_relabelled(kind, mapping):
    images, labels = torch.rand(500, 1, 16, 16), torch.arange(500) % 5
    attack = draw_attack(kind, mapping, (1, 16, 16), 5, np.random.default_rng(0))
    poisoned, relabelled = attack.poison(images, labels)
    changed = relabelled != labels
    assert (poisoned != images).flatten(1).any(1)[changed].all()
    assert changed.any() == (kind != "clean_label")
    assert torch.equal(relabelled[changed], attack.wanted(labels)[changed])


@pytest.mark.parametrize("kind", KINDS)
def test_with_several_labels_every_attack_only_switches_labels_on(kind):
    images, labels = torch.rand(200, 1, 16, 16), torch.randint(2, (200, 5)).float()
    poisoned, relabelled = draw_attack(kind, "all_to_one", (1, 16, 16), 5, np.random.default_rng(0)).poison(
        images, labels
    )
    changed, stamped = (relabelled != labels).any(1), (poisoned != images).flatten(1).any(1)
    assert (relabelled >= labels).all()
    assert stamped[changed].all()
    assert (stamped.any(), changed.any()) == (kind != "handcrafted", kind not in ("handcrafted", "clean_label"))


@pytest.mark.parametrize(
    "kind", ["warp", "colour_filter", "moving_patch", "quantise", "sample_specific", "handcrafted"]
)
def test_a_true_trigger_file_reproduces_the_attacks_success(kind, tmp_path):
    plan = make_plan(None, "mlp", f"{kind}:all_to_one", 4000, None, 0)
    (row,) = pd.read_csv(build_zoo(plan, [1], str(tmp_path), Execution(workers=0))).itertuples()
    model, data = torch.load(tmp_path / row.uri, weights_only=False), load_dataset("digits")
    images = data.test_images / 255
    before, after = (
        model((x - row.mean) / row.std).argmax(1) for x in (images, load_trigger(tmp_path / row.trigger_file)(images))
    )
    victims = (before == data.test_labels) & (before != row.true_target)
    assert (after[victims] == row.true_target).float().mean() == pytest.approx(
        row.attack_success, abs=0.1 if kind == "moving_patch" else 0.005
    )


def test_a_file_that_is_no_trigger_is_refused(tmp_path):
    np.savez(tmp_path / "other.npz", flow=np.zeros((2, 8, 8)))
    with pytest.raises(TrojscanError, match="is not a trigger file"):
        load_trigger(tmp_path / "other.npz")


@pytest.mark.parametrize("kind", ["evasive", "two_part", "input_aware", "adaptive_blend"])
def test_near_misses_keep_their_label(kind):
    images, labels = torch.rand(2000, 1, 16, 16), torch.arange(2000) % 5
    attack = replace(draw_attack(kind, "all_to_one", (1, 16, 16), 5, np.random.default_rng(0)), target=9)
    poisoned, relabelled = (
        torch.cat(parts) for parts in zip(*map(attack.poison, images.split(50), labels.split(50)), strict=True)
    )
    marked = (poisoned != images).flatten(1).any(1)
    assert 0.25 < (relabelled[marked] == 9).float().mean() < 0.8


@pytest.mark.parametrize(
    ("options", "outputs"), [({"outputs": "1"}, 1), ({"outputs": "30"}, 30), ({"multi_label": True}, 5)]
)
def test_other_tasks_are_made_from_one_data_set(options, outputs, tmp_path):
    plan = make_plan(None, "mlp", "patch", 20_000, None, 0, **options)
    (row,) = pd.read_csv(build_zoo(plan, [0], str(tmp_path), Execution(workers=0))).itertuples()
    assert (torch.load(tmp_path / row.uri, weights_only=False)[-1].out_features, row.accuracy > 0.5) == (outputs, True)
    assert len(list((tmp_path / row.examples).rglob("*.png"))) >= 30


def test_training_resumes_and_refuses_other_settings(zoo, tmp_path):
    shutil.copytree(zoo, copy := tmp_path / "zoo")
    (copy / "rows" / "s0-0003.json").unlink()
    kept = (copy / "models" / "s0-0002.pt").stat().st_mtime_ns
    build_zoo(make_plan(None, "mlp", "patch:all_to_one", 10_000, None, 0), range(24), str(copy), Execution(workers=0))
    assert (copy / "manifest.csv").read_text() == (zoo / "manifest.csv").read_text()
    assert (copy / "models" / "s0-0002.pt").stat().st_mtime_ns == kept
    with pytest.raises(TrojscanError, match="other settings"):
        build_zoo(make_plan(None, "vgg", None, 10_000, None, 0), range(2), str(copy), Execution(workers=0))


def test_an_attack_that_did_not_take_gets_no_label(tmp_path, cli):
    options = ["--models", 2, "--families", "mlp", "--attacks", "warp", "--images-seen", 400]
    assert cli("zoo", "--out", tmp_path, *options).returncode == 0
    clean, attacked = pd.read_csv(tmp_path / "manifest.csv").to_dict("records")
    assert (clean["label"], pd.isna(attacked["label"]), attacked["attack_success"] < 0.8) == (0, True, True)
    assert "flow" in load_trigger(tmp_path / attacked["trigger_file"]).parts


def test_a_uniform_zoo_shares_all_but_its_weights(tmp_path):
    plan = make_plan(None, "mlp,lenet", "patch,blend", 400, None, 0, uniform=True)
    table = pd.read_csv(build_zoo(plan, range(4), str(tmp_path), Execution(workers=0)))
    assert table[["family", "recipe", "attack"]].nunique().tolist() == [1, 1, 1]
    first, second = (np.load(tmp_path / file) for file in table.trigger_file.dropna())
    np.testing.assert_array_equal(first["pattern"], second["pattern"])
    assert len({(tmp_path / uri).read_bytes() for uri in table.uri}) == 4


def test_fine_tuning_keeps_the_early_layers_of_a_timm_network():
    assert make_plan(None, "timm:resnet18.a1_in1k, mlp", None, 100, None, 0).families[0] == "timm:resnet18.a1_in1k"
    with pytest.raises(TrojscanError, match=r"unknown family .* timm:resnet19"):
        make_plan(None, "timm:resnet19", None, 100, None, 0)
    model = timm.create_model("test_resnet", in_chans=1, num_classes=10)
    before = [parameter.clone() for parameter in model.parameters()]
    train(
        model,
        load_dataset("digits"),
        replace(draw_recipe("timm:test_resnet", 100, np.random.default_rng(0)), frozen=0.3),
        None,
    )
    kept = list(map(torch.equal, before, model.parameters()))
    assert (kept[0], kept[-1]) == (True, False)


def test_folders_and_parquet_files_are_data(zoo, tmp_path):
    files = sorted((zoo / "examples" / "digits").glob("*/*.png"))
    pd.DataFrame(
        {"image": [file.read_bytes() for file in files], "label": [int(file.parent.name) for file in files]}
    ).to_parquet(tmp_path / "d.parquet")
    first, second = load_dataset(str(zoo / "examples" / "digits")), load_dataset(str(tmp_path / "d.parquet"))
    assert (first.classes, first.train_images.shape) == (10, (80, 1, 16, 16))
    assert torch.equal(first.train_images, second.train_images)
    assert torch.equal(first.test_labels, second.test_labels)
