import copy
import io
import pickle
import zipfile

import pytest
import safetensors.torch
import torch
import torchvision
from loading_helpers import IMAGES, assert_networks, located, logits, networks, settled, tiny, to_bytes
from torch import nn
from torch.nn.utils import prune

from trojscan import TrojscanError
from trojscan.loading.allowed import Trust
from trojscan.loading.checkpoints import load_networks
from trojscan.loading.repair_marks import mark_for, repaired_from
from trojscan.loading.rewriting import Rewriter, weight_files
from trojscan.run import sources

ORIGINAL = "ab" * 32


def rewritten(files, original=ORIGINAL):
    """The files with every writable parameter changed, and the network that they should now hold."""
    module = load_networks(files)[0].module
    rewriter, changed = Rewriter(files, module, Trust()), copy.deepcopy(module)
    for name in rewriter.writable:
        changed.get_parameter(name).data *= 1.25
    assert not torch.equal(logits(changed), logits(module))
    return {**files, **rewriter.rewritten(changed, mark_for(original))}, changed


def torch_load(content):
    return torch.load(io.BytesIO(content), weights_only=False)


@pytest.mark.parametrize(
    ("save", "load"),
    [
        (to_bytes, torch_load),
        (lambda model: to_bytes(model, _use_new_zipfile_serialization=False), torch_load),
        (lambda model: to_bytes(nn.DataParallel(model.to(memory_format=torch.channels_last))), torch_load),
        (pickle.dumps, pickle.loads),
    ],
)
def test_a_whole_module_loads_as_it_did_and_names_its_latest_original(save, load):
    content = save(settled(tiny()))
    files, changed = rewritten(rewritten({"file": content}, "cd" * 32)[0])
    assert type(load(files["file"])) is type(load(content))
    torch.testing.assert_close(logits(load(files["file"]).cpu(), IMAGES), logits(changed))
    assert_networks(files["file"], [changed])
    assert (repaired_from([content]), repaired_from(files.values())) == (None, ORIGINAL)


@pytest.fixture(scope="module")
def weights():
    torch.manual_seed(0)
    return torchvision.models.squeezenet1_1(num_classes=3).state_dict()


def test_a_training_checkpoint_keeps_its_keys_types_and_other_contents(weights, tmp_path):
    saved = {"epoch": 7, "state_dict": {f"module.{name}": tensor.half() for name, tensor in weights.items()}}
    files, changed = rewritten({"file": to_bytes(saved | {"history": torch.arange(5.0)})})
    (tmp_path / "copy.pt").write_bytes(files["file"])
    found = torch.load(tmp_path / "copy.pt", weights_only=True, mmap=True)
    assert (found["epoch"], found["history"].tolist()) == (7, [0, 1, 2, 3, 4])
    expected = {f"module.{name}": tensor.half() for name, tensor in changed.state_dict().items()}
    torch.testing.assert_close(found["state_dict"], expected, rtol=0, atol=0)


def test_safetensors_keep_their_metadata(weights, tmp_path):
    files, changed = rewritten({"file": safetensors.torch.save(dict(weights), {"format": "pt"})})
    (tmp_path / "copy").write_bytes(files["file"])
    torch.testing.assert_close(safetensors.torch.load(files["file"]), dict(changed.state_dict()))
    assert safetensors.safe_open(tmp_path / "copy", "pt").metadata()["format"] == "pt"
    assert repaired_from(files.values()) == ORIGINAL


def test_every_shard_and_twin_of_a_hugging_face_folder_changes(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, patch_size=8, **sizes))
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    shards = [safetensors.torch.load_file(shard) for shard in tmp_path.glob("*.safetensors")]
    torch.save({name: tensor for shard in shards for name, tensor in shard.items()}, tmp_path / "pytorch_model.bin")
    files, changed = rewritten(sources.read(located(tmp_path)))
    for name, content in files.items():
        (tmp_path / name).unlink()
        (tmp_path / name).write_bytes(content)
    assert len(shards) > 1
    assert_networks(tmp_path, [changed])
    torch.testing.assert_close(logits(type(model).from_pretrained(tmp_path)), logits(changed))


def test_parameters_that_cannot_be_found_or_told_apart_are_left_alone():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3))
    model[3].load_state_dict(model[2].state_dict())
    prune.l1_unstructured(model[4], "weight", 0.5)
    rewriter = Rewriter({"file": (content := to_bytes(model))}, networks(content)[0].module, Trust())
    assert set(rewriter.writable) == {"1.weight", "1.bias", "4.bias"}


def test_a_graph_format_is_refused_before_it_is_loaded():
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        archive.writestr("model/constants.pkl", b"")
    with pytest.raises(TrojscanError, match="repair cannot write TorchScript files"):
        weight_files({"file": sink.getvalue()})


def pruned(model):
    for layer in (model[0], model[-1]):
        prune.l1_unstructured(layer, "weight", 0.5)
    return to_bytes(model)


@pytest.mark.parametrize(
    ("save", "cause"),
    [(pruned, "pruned"), (lambda model: pickle.dumps(model, 2), "protocol 2")],
)
def test_a_form_that_cannot_be_written_is_named(save, cause):
    with pytest.raises(TrojscanError, match=f"repair cannot write .*{cause}"):
        rewritten({"file": save(tiny())})
