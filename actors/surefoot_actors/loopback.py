"""The settings that keep a local Ray on loopback. Ray reads some of them as it is imported."""

import os
import secrets
import site
from pathlib import Path

_SELDOM = "600000"  # milliseconds
# Ray features that an embedded cluster turns off, to leave the CPUs to training.
LEAN = {
    # An idle process for each CPU, none of which a worker could use.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Its limit of one start per CPU would queue a supervisor behind the loading of torch.
    "RAY_worker_maximum_startup_concurrency": str(max(4, os.cpu_count() or 1)),
    # Metrics for Ray's own dashboard, which is off.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_debug_dump_period_milliseconds": _SELDOM,
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_metrics_report_interval_ms": _SELDOM,
    "RAY_ray_events_report_interval_ms": _SELDOM,
    "REPORTER_UPDATE_INTERVAL_MS": _SELDOM,
    # For an object store and for queues of tasks, neither of which Surefoot uses.
    "RAY_local_fs_monitor_interval_ms": _SELDOM,
    "RAY_raylet_check_gc_period_milliseconds": "10000",
    "RAY_report_worker_backlog_interval_ms": "10000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
}


def loopback_env(scratch: Path) -> dict[str, str]:
    """For a private cluster on this machine. Ray would probe a public address to learn its own."""
    return quiet_env(scratch) | {
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: the node is 127.0.0.1
    }


def quiet_env(scratch: Path) -> dict[str, str]:
    """The environment for every process of a cluster, to be set before `import ray`.

    Left alone, a Ray head calls cloud metadata addresses and a statistics host, even with usage
    statistics and its dashboard off. `scratch` must be private, and short enough for the names of
    sockets within it.
    """
    home = scratch / "home"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")  # with this, no cloud is looked for
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with HOME
        "RAY_AUTH_MODE": "token",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the current folder
        "RAY_TMPDIR": str(scratch),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_worker_niceness": "0",  # at Ray's 15, any busy program would starve the heartbeats
    }
