"""Ray's fake provider and Ray's command line, starting nodes with the minimal agents that `pip install ray` gives.

A raylet gives its full agent 15 s to start, which a busy machine misses.
"""

import sys

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

__all__ = ["FakeMultiNodeProvider"]
sys.modules["ray.dashboard.optional_deps"] = None

if __name__ == "__main__":
    from ray._private import ray_constants, services
    from ray.scripts.scripts import main

    # Ray lets no node join while it is kept on loopback, and otherwise looks for a route to a public address.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda address=None: "127.0.0.1"
    main()
