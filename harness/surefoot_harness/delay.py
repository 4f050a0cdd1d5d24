"""A link with latency, for kernels without netem: two tap devices, and frames relayed between.

Arguments: the two devices' names, and the seconds that a frame takes from the first to the second.
It prints a line once they exist.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def _tap(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    return device


def relay(near: int, far: int, seconds: float) -> None:
    held = deque[tuple[float, bytes]]()
    while True:
        wait = max(0.0, held[0][0] - time.monotonic()) if held else None
        ready = select.select([near, far], [], [], wait)[0]
        with suppress(OSError):  # a device that is down drops frames
            if near in ready:
                held.append((time.monotonic() + seconds, os.read(near, 2**16)))
            if far in ready:
                os.write(near, os.read(far, 2**16))
            while held and held[0][0] <= time.monotonic():
                os.write(far, held.popleft()[1])


if __name__ == "__main__":
    ends = _tap(sys.argv[1]), _tap(sys.argv[2])
    print(flush=True)
    relay(*ends, float(sys.argv[3]))
