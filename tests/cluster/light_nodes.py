"""Ray's fake provider and Ray's command line, starting nodes with the minimal agents that `pip install ray` gives.

A raylet gives its full agent 15 s to start, which a busy machine misses.
"""

import sys

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

__all__ = ["FakeMultiNodeProvider"]
sys.modules["ray.dashboard.optional_deps"] = None

if __name__ == "__main__":
    from ray.scripts.scripts import main

    main()
