"""Rewrites the index by which bare state_dicts are recognised. Run it after upgrading torchvision or timm."""

import json
from collections import defaultdict
from pathlib import Path

import timm
import torchvision

from trojscan.loading import architectures


def main() -> None:
    names = [f"torchvision:{name}" for name in torchvision.models.list_models(torchvision.models)]
    names += [
        f"timm:{name}" for name in timm.list_models(exclude_filters=["*giant*", "*enormous*", "*_7b_*", "*_3b_*"])
    ]
    index = defaultdict(list)
    for name in names:
        index[architectures.signature(architectures.skeleton(architectures.factory(name)).state_dict())].append(name)
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in index.items())
    Path(architectures.__file__).with_name(architectures.INDEX_FILE).write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
