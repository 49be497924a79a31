"""Ray's fake provider, with the minimal agents that `pip install ray` gives.

A raylet gives its full agent 15 s to start, which a busy machine misses when several nodes start together.
"""

import sys

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

__all__ = ["FakeMultiNodeProvider"]
sys.modules["ray.dashboard.optional_deps"] = None
