"""Rewrites the index by which bare state_dicts are recognised. Run it after upgrading torchvision or timm."""

import contextlib
import json
from collections import defaultdict
from pathlib import Path
from unittest import mock

import timm
import torch
import torchvision

from trojscan.loading import architectures, fitting

# Only shapes matter here, and filling tensors on the meta device takes most of the time.
FILLS = ("uniform_", "normal_", "erfinv_", "clamp_", "mul_", "add_", "div_", "fill_", "zero_")
INITIALISERS = ("uniform_", "normal_", "trunc_normal_", "kaiming_uniform_", "kaiming_normal_", "xavier_uniform_")


def main() -> None:
    names = [f"torchvision:{name}" for name in torchvision.models.list_models(torchvision.models)]
    names += [
        f"timm:{name}" for name in timm.list_models(exclude_filters=["*giant*", "*enormous*", "*_7b_*", "*_3b_*"])
    ]
    index = defaultdict(list)
    with contextlib.ExitStack() as patches:
        for owner, functions in ((torch.Tensor, FILLS), (torch.nn.init, INITIALISERS)):
            for function in functions:
                patches.enter_context(mock.patch.object(owner, function, lambda tensor, *_, **__: tensor))
        for name in names:
            index[architectures.signature(fitting.skeleton(architectures.named(name).make).state_dict())].append(name)
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in index.items())
    Path(architectures.__file__).with_name(architectures.INDEX_FILE).write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
