"""Starting, joining and looking at a Ray cluster. All of Ray's private calls are here.

For a cluster of this machine alone, apply `loopback.loopback_env` before importing this module.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray._private import accelerators, services, state
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.exceptions import AuthenticationError, RayError

from surefoot.gpus import LOGICAL, describe_driver, present
from surefoot.protocol.reports import LEASE
from surefoot.scheduling.model import Amount
from surefoot_actors.controller.cluster_snapshot import RayNode

log = logging.getLogger(__name__)

NAMESPACE = "surefoot"

# Gradients and state travel outside Ray's object store, which would take 30% of the memory.
_OBJECT_STORE_BYTES = 256 * 1024 * 1024
_SERVICE_LABEL = "surefoot/service"
# With these, Ray writes no node off, and no node gives up on its head, within the workers' lease.
_PATIENT = {
    "health_check_period_ms": 3000,
    "health_check_timeout_ms": 1000,
    "health_check_failure_threshold": int(1.25 * LEASE / 3),
    "gcs_rpc_server_reconnect_timeout_s": int(1.5 * LEASE),
}
_HEAD_RESOURCE = "node:__internal_head__"


class LocalNode(Node):
    """Ray's processes on this machine. They die with the thread that starts them, however it ends.

    Without an `address` they are a head, which other machines can join if it is `serving` a host
    and a port. `worker_home` is the HOME of all but the head's own.
    With `drain_on_sigterm`, this process answers SIGTERM as `ray start --block` does.
    `gpus` on a machine that has none are logical.
    """

    def __init__(
        self,
        folder: Path,
        *,
        address: str | None = None,
        serving: Sequence[Any] | None = None,
        cpus: int | None = None,
        gpus: int | None = None,
        labels: Mapping[str, str] | None = None,
        worker_home: str | None = None,
        drain_on_sigterm: bool = False,
        **options: Any,
    ) -> None:
        self._worker_home = worker_home
        self._unanswered = 0
        if gpus and not (present() or _gpus_that_ray_finds()):
            os.environ.setdefault(LOGICAL, "1")
        elif gpus is None and present() and not _gpus_that_ray_finds():
            log.warning("This machine has a GPU, but Ray finds none: it has %s.", describe_driver())
        if serving is not None:
            options |= {"gcs_server_port": serving[1], "_system_config": dict(_PATIENT)}
        params = RayParams(
            gcs_address=address,
            # Asked without an address, Ray finds its own by connecting a socket to a public one.
            node_ip_address=serving[0] if serving else services.get_node_ip_address(address),
            temp_dir=str(folder),
            num_cpus=cpus,
            num_gpus=gpus,
            labels=dict(labels or {}),
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            include_log_monitor=False,  # type: ignore[arg-type]
            no_monitor=True,
            min_worker_port=0,
            max_worker_port=0,
            **options,
        )
        super().__init__(params, head=address is None, shutdown_at_exit=drain_on_sigterm)

    def start_ray_processes(self) -> None:
        if self._worker_home:
            os.environ["HOME"] = self._worker_home
        super().start_ray_processes()

    def connect(self) -> None:
        """Make this process a driver on this node."""
        ray.init(
            address=self.gcs_address,
            namespace=NAMESPACE,
            log_to_driver=False,
            logging_level=logging.WARNING,
            _temp_dir=self.get_temp_dir_path(),  # picks this node among those on the machine
        )

    def failure(self, patience: int) -> str | None:
        """Why this node has failed, or None if it is healthy. Takes up to a second.

        The head may leave `patience` calls in a row unanswered.
        """
        if dead := {name for name, _ in self.dead_processes()} & {"gcs_server", "raylet"}:
            return f"Ray's {min(dead)} ended"
        try:
            self.get_gcs_client().internal_kv_exists(b"surefoot", None, timeout=1)
            self._unanswered = 0
        except (RayError, ConnectionError):
            self._unanswered += 1
        return "The Ray head does not answer" if self._unanswered > patience else None

    def written_off(self) -> str | None:
        """Why this node will never work again. A head that is only out of reach is no reason."""
        if dead := {name for name, _ in self.dead_processes()} & {"gcs_server", "raylet"}:
            return f"Ray's {min(dead)} ended"
        try:
            (alive,) = self.get_gcs_client().check_alive([ray.NodeID.from_hex(self.node_id)], 2)
        except AuthenticationError:
            return "The head is a new one"
        except (RayError, ConnectionError):
            return None
        return None if alive else "The head has written this node off"

    def stop(self) -> None:
        ray.shutdown()
        self.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)


def _gpus_that_ray_finds() -> int:
    manager = accelerators.get_accelerator_manager_for_resource("GPU")
    return manager.get_current_node_num_accelerators() if manager else 0


def join(address: str, folder: Path) -> LocalNode:
    """Add a node without resources to a cluster: a driver needs one beside it.

    Ray Client needs no local node, but cannot see draining nodes.
    """
    found = services.canonicalize_bootstrap_address(address)
    return LocalNode(folder, address=found, cpus=0, gpus=0, labels={_SERVICE_LABEL: "true"})


def look() -> list[RayNode]:
    """The live nodes, except those that `join` added."""
    draining = state.state.get_draining_nodes()
    available = state.available_resources_per_node()
    found = []
    for node in ray.nodes():
        if node["Alive"] and _SERVICE_LABEL not in node["Labels"]:
            total = node["Resources"]
            free = available.get(node["NodeID"], total)
            found.append(
                RayNode(
                    id=node["NodeID"],
                    hostname=node["NodeManagerHostname"],
                    address=node["NodeManagerAddress"],
                    port=node["NodeManagerPort"],
                    head=_HEAD_RESOURCE in total,
                    draining=node["NodeID"] in draining,
                    labels=node["Labels"],
                    memory_bytes=int(total.get("memory", 0)),
                    total=Amount(total.get("CPU", 0), total.get("GPU", 0)),
                    free=Amount(free.get("CPU", 0), free.get("GPU", 0)),
                )
            )
    return found
