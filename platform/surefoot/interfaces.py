"""Tells Gloo and NCCL which network interface a node is known by.

Left alone, Gloo goes by the host's name, which often resolves to loopback, and NCCL takes the first
interface that it likes, which the other nodes may not reach.
"""

import psutil


def socket_settings(address: str) -> dict[str, str]:
    """Defaults for the environment. Empty if no interface has this address."""
    for name, own in psutil.net_if_addrs().items():
        if any(each.address == address for each in own):
            # Without the "=", NCCL would take eth10 for eth1 too.
            return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
    return {}
