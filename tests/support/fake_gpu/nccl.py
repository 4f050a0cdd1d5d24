"""Stands in for `ProcessGroupNCCL` on the fake GPU, with NCCL's bad habits and Gloo's sockets.

Transfers run one at a time and in order. One whose peer is lost never ends, and an abort leaves
garbage in every tensor that was to be written.
"""

import os
import queue
import threading
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.support.fake_gpu.kernels import as_host

bytes_moved = Counter()  # by the name of the call


class _Work:
    def __init__(self, written):
        self.written, self.done = written, False

    def is_completed(self):
        return self.done

    def is_success(self):
        raise NotImplementedError("WorkNCCL::isSuccess() is deprecated")

    def wait(self):
        assert self.done, "this would have blocked"


class ProcessGroup:
    @staticmethod
    def Options():
        return SimpleNamespace(config=SimpleNamespace())

    def __init__(self, store, rank, size, options):
        self._store, self._rank, self._size = store, rank, size
        self._stream, self._unfinished = queue.SimpleQueue(), set()
        self._writing = threading.Lock()

    def eager_connect_single_device(self, device):
        gpu = os.environ.get("NCCL_HOSTID"), os.environ.get("CUDA_VISIBLE_DEVICES")
        self._store.set(f"gpu{self._rank}", repr(gpu))
        if len({self._store.get(f"gpu{rank}") for rank in range(self._size)}) < self._size:
            raise dist.DistBackendError("Duplicate GPU detected")
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(minutes=10)
        gloo = dist.ProcessGroupGloo(self._store, self._rank, self._size, options)
        threading.Thread(target=self._run, args=[gloo], daemon=True).start()

    def _run(self, gloo):
        for call, work, result in iter(self._stream.get, None):
            try:
                call(gloo, result).wait()
            except RuntimeError:
                return
            with self._writing:
                if work in self._unfinished:
                    self._unfinished.remove(work)
                    if work.written is not None:
                        work.written.copy_(result)
                    work.written, work.done = None, True

    def _launch(self, name, tensor, call, writes=True):
        host = _checked(tensor)
        bytes_moved[name] += tensor.nbytes
        work = _Work(host if writes else None)
        self._unfinished.add(work)
        self._stream.put((call, work, host.clone()))
        return work

    def allreduce(self, tensors, options=None):
        (tensor,), options = tensors, options or dist.AllreduceOptions()
        return self._launch("allreduce", tensor, lambda gloo, it: gloo.allreduce([it], options))

    def broadcast(self, tensor, source):
        return self._launch("broadcast", tensor, lambda gloo, it: gloo.broadcast(it, source))

    def _allgather_base(self, everyone, mine):
        own = _checked(mine)
        return self._launch("allgather", everyone, lambda gloo, it: gloo._allgather_base(it, own))

    def alltoall_base(self, into, out, *more):
        own = _checked(out)
        return self._launch("alltoall", into, lambda gloo, it: gloo.alltoall_base(it, own, *more))

    def send(self, tensors, *more):
        return self._launch("send", *tensors, lambda gloo, it: gloo.send([it], *more), writes=False)

    def recv(self, tensors, *more):
        return self._launch("recv", *tensors, lambda gloo, it: gloo.recv([it], *more))

    def abort(self):
        self._stream.put(None)
        with self._writing:
            while self._unfinished:
                work = self._unfinished.pop()
                if work.written is not None and work.written.numel():
                    work.written.view(-1).view(torch.uint8).fill_(255)  # NaN, as a float
                work.written, work.done = None, True


def _checked(tensor):
    if tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError("Tensors must be CUDA, dense and contiguous")
    return as_host(tensor)
