"""The files were written by scripts/write_old_pickles.py under the releases in their names."""

import lzma
from pathlib import Path

import pytest
import torch

from trojscan.loading.checkpoints import load_checkpoint
from trojscan.loading.torch_files import TorchFile
from trojscan.network.classifier import Classifier

FILES = sorted(Path(__file__).with_name("old_releases").glob("*.xz"))
IMAGES = torch.arange(2 * 3 * 96 * 96.0).view(2, 3, 96, 96).remainder(251) / 251


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_old_pickles_give_the_logits_that_they_gave_then(path, monkeypatch):
    monkeypatch.setattr("trojscan.loading.limits._SLACK", 1 << 30)  # these files share their weights
    content = lzma.decompress(path.read_bytes())
    expected = torch.tensor(TorchFile(content).root["logits"])
    logits = Classifier(load_checkpoint({"model.pt": content}).module, (3, 96, 96)).logits(IMAGES)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3 * expected.abs().max())
