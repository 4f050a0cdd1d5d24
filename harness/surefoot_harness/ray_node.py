"""One Ray node, which lives until its standard input closes. `NodeProcess` runs it."""

import json
import sys
from pathlib import Path

from surefoot_actors.cluster import LocalNode

if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    node = LocalNode(Path(options.pop("folder")), drain_on_sigterm=True, **options)
    raylet = node.all_processes["raylet"][0].process
    facts = {"id": node.node_id, "address": node.gcs_address, "raylet": raylet.pid}
    print(json.dumps(facts), flush=True)
    sys.stdin.read()
    node.stop()
