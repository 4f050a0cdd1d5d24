"""Serves torch's store to the ranks of a torchrun job, on the socket that it is handed.

torchrun's agent does the same. Rank 0 could, but it would listen on every interface.
"""

import signal
import socket
import sys

from torch.distributed import TCPStore

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # ranks may need it to save as their node drains
    listener = socket.socket(fileno=int(sys.argv[1]))
    host, port = listener.getsockname()[:2]
    store = TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    while True:
        signal.pause()
