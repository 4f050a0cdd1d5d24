"""Names from `surefoot_harness`. Import them from there."""

from surefoot_harness.ray_cluster import RayCluster, alive, session_members
from surefoot_harness.server import Server
from surefoot_harness.waiting import until

__all__ = ["RayCluster", "Server", "alive", "session_members", "until"]
