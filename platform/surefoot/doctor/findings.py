"""What the nodes' reports mean, and what to change. Pure."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

PREFIX = "doctor: "  # of a job's line with its result
REPORT = "report.json"

Json = dict[str, Any]

_LEAST_SHM = 512 << 20
_SLOW_LINK = 1e9  # bits per second


@dataclass(frozen=True)
class Finding:
    node: str
    check: str
    status: Literal["ok", "warning", "fault", "skipped"]
    detail: str
    remedy: str = ""


def of_node(
    name: str, node: Json, report: Json, reports: Mapping[int, Json], names: Mapping[int, str]
) -> Iterator[Finding]:
    """`reports` and `names` are of all nodes whose jobs ran, by their numbers."""
    yield _versions(name, report, list(reports.values()))
    yield _gpu(name, node, report)
    yield _shm(name, report)
    for number, link in report["links"].items():
        if int(number) in reports:  # or that node has a fault of its own
            yield _link(name, names[int(number)], link)


def _versions(name: str, report: Json, reports: list[Json]) -> Finding:
    def describe(it: Json) -> str:
        return ", ".join(" ".join(pair) for pair in it["versions"].items())

    own, ((usual, _),) = describe(report), Counter(map(describe, reports)).most_common(1)
    if own == usual:
        return Finding(name, "versions", "ok", own)
    remedy = f"Install what the other nodes have, {usual}, into {report['python']}'s environment."
    return Finding(name, "versions", "fault", own, remedy)


def _gpu(name: str, node: Json, report: Json) -> Finding:
    if report["gpu"]:
        return Finding(
            name, "GPU", "ok", f"{node['gpus']:g} of {report['gpu']}, {report['driver']}"
        )
    if node["gpus"] and report["logical"]:
        return Finding(name, "GPU", "warning", "its GPUs are logical, so jobs train on the CPU")
    if node["gpus"]:
        return Finding(name, "GPU", "skipped", "all are in use")
    if report["driver"]:
        remedy = "If it should train on them, install a working driver, and start the node again."
        detail = f"it has a card and {report['driver']}, but offers none"
        return Finding(name, "GPU", "warning", detail, remedy)
    return Finding(name, "GPU", "ok", "none")


def _shm(name: str, report: Json) -> Finding:
    detail = f"{report['shm'] / 2**20:,.0f} MiB free"
    if report["shm"] >= _LEAST_SHM:
        return Finding(name, "/dev/shm", "ok", detail)
    remedy = (
        "NCCL and loader processes need 512 MiB or more there. Start a container with "
        "--shm-size=8g, or run `mount -o remount,size=8g /dev/shm`."
    )
    return Finding(name, "/dev/shm", "fault", detail, remedy)


def _link(name: str, peer: str, link: Json) -> Finding:
    check = f"link to {peer}"
    if "error" in link:
        remedy = "Let the two reach each other on every TCP port: look at firewalls and routes."
        return Finding(name, check, "fault", link["error"], remedy)
    detail = ", ".join(f"{backend} {speed / 1e9:.2f} Gbit/s" for backend, speed in link.items())
    if max(link.values()) >= _SLOW_LINK:
        return Finding(name, check, "ok", detail)
    remedy = "On so slow a link, larger models need `compress: bf16` or a periodic `sync`."
    return Finding(name, check, "warning", detail, remedy)


def of_failed_job(name: str, job: Json, events: list[Json]) -> Finding:
    """The node's job has ended without a report, or has run out of time."""
    lost = [it["message"].partition("\n")[0] for it in events if it["kind"] == "worker_lost"]
    why = job["reason"] if job["state"] == "failed" or not lost else lost[-1]
    if "cannot see the job's files" in why:
        remedy = "Mount the server's --storage there at the same path, or use an s3:// one."
        return Finding(name, "storage", "fault", why.partition(". All")[0], remedy)
    if "cannot use the GPU" in why:
        detail, _, remedy = why.partition(". Install")
        return Finding(name, "GPU", "fault", detail, f"Install{remedy}")
    remedy = (
        f"See `surefoot events {job['id']}`. Each node needs the same Surefoot and Python at the "
        "same path, and must reach the head on every port."
    )
    return Finding(name, "worker", "fault", why, remedy)
