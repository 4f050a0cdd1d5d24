"""Every NCCL call that Surefoot makes, and a failure or an abort at each point of one."""

import os
import threading

import psutil
import pytest
import torch

from surefoot.training.comm import nccl
from surefoot.training.comm.transport import Pending, Transport
from surefoot.training.errors import Interrupted
from surefoot_harness.waiting import until

SYSTEM_ERROR, REMOTE_ERROR, IN_PROGRESS = 2, 6, 7
MIB = 1 << 20

# Each starts a transfer on rank 0 of two.
CALLS = {
    "all_reduce": lambda group, x: group.all_reduce(x),
    "all_gather": lambda group, x: group.all_gather(x, x[: len(x) // 2]),
    "all_to_all": lambda group, x: group.all_to_all(x, x[:0], [0, len(x)], [0, 0]),
    "broadcast": lambda group, x: group.send_to_all(x, 1),
    "send": lambda group, x: group.send_to(x, 1),
    "receive": lambda group, x: group.receive_from(x, 1),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def on_gpu(*values):
    return torch.tensor(values, dtype=torch.float32).cuda()


def mebibytes(count):
    return torch.empty(count * MIB // 4, device="cuda")


def nccl_threads():
    return sum(thread.name == "surefoot-nccl" for thread in threading.enumerate())


@pytest.mark.parametrize("size", [2, 3])
def test_each_collective_moves_the_right_data(ranks, stub, size):
    def act(rank, group):
        total, everyone, told = on_gpu(rank + 1, 10), on_gpu(*[0] * size), on_gpu(rank)
        # As in exact mode: only some members have a piece, and send a slice of it to each.
        senders = range(1, size)
        piece = on_gpu(*range(10 * rank, 10 * rank + size)) if rank else on_gpu()
        slices = on_gpu(*[0] * len(senders))
        gets, gives = [int(r in senders) for r in range(size)], [int(rank in senders)] * size
        started = [
            group.all_reduce(total),
            group.all_gather(everyone, on_gpu(rank)),
            group.send_to_all(told, size - 1),
            group.all_to_all(slices, piece, gets, gives),
        ]
        for pending in started:
            group.wait(pending)
        return [tensor.tolist() for tensor in (total, everyone, told, slices)]

    assert ranks.each(ranks.connect(size), act) == [
        [
            [size * (size + 1) / 2, 10 * size],
            list(range(size)),
            [size - 1],
            [10 * sender + rank for sender in range(1, size)],
        ]
        for rank in range(size)
    ]


def test_two_members_talk_on_the_groups_own_communicator_without_the_third(ranks, stub):
    first, _, third = ranks.connect(3)
    received = on_gpu(0, 0)
    sending = first.send_to(on_gpu(4, 5), 2)
    third.wait(third.receive_from(received, 0))
    first.wait(sending)
    assert received.tolist() == [4, 5]
    assert stub.live_communicators == 3


def test_a_transfer_is_queued_behind_the_stream_that_started_it(ranks, stub):
    first, _ = ranks.connect(2)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        first.wait(first.send_to(on_gpu(1), 1))
    assert stub.stream_waited_for == side.cuda_stream


@pytest.mark.parametrize(("exact", "transfers"), [(False, 1), (True, 2)])
def test_connecting_makes_the_transfers_that_steps_will_need(ranks, stub, exact, transfers):
    ranks.connect(2, all_to_all=exact)
    assert stub.enqueues == transfers


def test_torchs_cache_is_emptied_before_nccl_allocates(ranks, stub):
    mebibytes(256)
    assert torch.cuda.memory_reserved() >= 256 * MIB
    ranks.connect(2)
    assert stub.bytes_in_use_at_connect < 64 * MIB


@pytest.mark.parametrize("point", ["init_state", "enqueue_state", "transfer_state"])
def test_a_connect_that_fails_does_not_count_as_connected(ranks, stub, point):
    setattr(stub, point, SYSTEM_ERROR)
    _, (first, _) = ranks.begin_to_connect(2)
    with pytest.raises(Interrupted, match=r"(?s)could not connect: .*system error"):
        first.result(30)


@pytest.mark.parametrize(
    ("point", "value"),
    [("init_state", IN_PROGRESS), ("enqueue_state", IN_PROGRESS), ("hold_transfers", 1)],
)
def test_a_connect_that_hangs_is_left_at_once_and_a_new_one_works(ranks, stub, point, value):
    setattr(stub, point, value)
    members, (first, _) = ranks.begin_to_connect(2)
    until(lambda: stub.polls_in_vain if value == IN_PROGRESS else stub.enqueues)
    members[0].abort()
    with pytest.raises(Interrupted, match="aborted"):
        first.result(30)
    if value == IN_PROGRESS:  # which only torch's timeout ends, and nobody has waited for that
        members[0].wait_for_gpu_memory(60)
        assert stub.aborts_begun == 0
    until(lambda: stub.aborts_begun, 20)
    setattr(stub, point, 0)
    ranks.connect(2)


def test_an_abort_before_the_connect_is_not_forgotten(ranks, stub):
    late = Transport(0, 1)
    late.abort()
    with pytest.raises(Interrupted):
        late.connect(lambda _: {}, "127.0.0.1", torch.device("cuda", 0), 5)


@each_call
@pytest.mark.parametrize("point", ["enqueue_state", "transfer_state"])
def test_nccls_error_interrupts_the_transfer_and_all_later_ones(ranks, stub, call, point):
    first, _ = ranks.connect(2)
    stub.hold_transfers = 1
    setattr(stub, point, REMOTE_ERROR)
    for _ in range(2):
        error = ranks.outcome(lambda: first.wait(call(first, mebibytes(1)))).result(30)
        assert "remote process exited" in error
        setattr(stub, point, 0)


@each_call
def test_an_abort_in_mid_transfer_never_passes_garbage_for_a_result(ranks, stub, call):
    first, _ = ranks.connect(2)
    stub.hold_transfers, stub.enqueues = 1, 0
    waiting = ranks.outcome(lambda: first.wait(call(first, mebibytes(1))))
    until(lambda: stub.enqueues)
    first.abort()
    assert waiting.result(30) == "the group was aborted"


@each_call
def test_an_abort_between_starting_and_waiting_is_noticed(ranks, stub, call):
    first, _ = ranks.connect(2)
    stub.hold_transfers, stub.enqueues = 1, 0
    pending = call(first, mebibytes(1))
    watched = pending.ending()
    until(lambda: stub.enqueues)
    first.abort()
    first.wait_for_gpu_memory(20)  # so NCCL has ended the kernel, and torch calls that complete
    for transfer in (pending, Pending(ending=lambda: watched), call(first, mebibytes(1))):
        with pytest.raises(Interrupted, match="aborted"):
            first.wait(transfer)


@pytest.mark.parametrize("name", ["all_reduce", "all_to_all", "send"])
def test_an_enqueue_that_hangs_holds_up_nobody_and_is_not_aborted_under_its_feet(ranks, stub, name):
    first, _ = ranks.connect(2)
    stub.enqueue_state, stub.enqueues = IN_PROGRESS, 0
    pending = CALLS[name](first, mebibytes(1))
    until(lambda: stub.enqueues)
    first.abort()
    with pytest.raises(Interrupted, match="aborted"):
        first.wait(pending)
    assert stub.aborts_begun == 0  # all of that came before torch's timeout
    until(lambda: stub.aborts_begun, 20)


@pytest.mark.parametrize("error", [0, REMOTE_ERROR])
def test_tensors_are_kept_until_the_abort_has_ended_and_no_longer(ranks, stub, error):
    (first, _), before = ranks.connect(2), torch.cuda.memory_allocated()
    stub.hold_transfers, stub.hold_abort, stub.enqueues = 1, 1, 0
    started = [first.all_reduce(mebibytes(16)) for _ in range(3)]
    until(lambda: stub.enqueues == 3)
    stub.transfer_state = error
    waiting = ranks.outcome(lambda: first.wait(started[0]))
    if error:
        until(lambda: stub.aborts_begun)
    first.abort()
    assert waiting.result(30) == "the group was aborted"
    until(lambda: stub.aborts_begun)
    assert torch.cuda.memory_allocated() == before + 48 * MIB
    stub.hold_abort = 0
    first.wait_for_gpu_memory(20)  # torch's watchdog would sleep for a minute over each
    assert (torch.cuda.memory_allocated(), nccl_threads()) == (before, 1)


def test_an_abort_that_hangs_does_not_stop_the_next_group(ranks, stub):
    first, _ = ranks.connect(2)
    stub.hold_abort = 1
    first.abort()
    until(lambda: stub.aborts_begun)
    first.wait_for_gpu_memory(0.01)

    def act(rank, group):
        group.wait(group.all_reduce(total := on_gpu(rank + 1)))
        return total.item()

    assert ranks.each(ranks.connect(2), act) == [3, 3]


def test_a_wrong_call_is_an_error_and_not_a_reason_to_regroup(ranks, stub):
    first, _ = ranks.connect(2)
    with pytest.raises(ValueError, match="world_size times input"):
        first.wait(first.all_gather(on_gpu(0), on_gpu(0)))


def test_fifty_groups_leave_no_thread_or_file_behind(ranks, stub):
    def counts():
        return psutil.Process().num_threads(), psutil.Process().num_fds()

    all_there = threading.Barrier(16)  # so that the pool has started all its threads
    ranks.each(range(16), lambda *_: all_there.wait())
    for number in range(51):
        members = ranks.connect(2)
        members[0].all_reduce(mebibytes(1))
        for member in members:
            member.abort()
            member.wait_for_gpu_memory(20)
        if not number:
            first = counts()
    until(lambda: all(now <= then for now, then in zip(counts(), first, strict=True)), 20, counts)


def test_the_settings_give_way_to_the_users_where_that_is_safe(monkeypatch):
    own = {"NCCL_RUNTIME_CONNECT": "1", "TORCH_NCCL_BLOCKING_WAIT": "0"}
    monkeypatch.setattr(os, "environ", own)
    nccl.configure("127.0.0.1", 8)
    assert own["NCCL_SOCKET_IFNAME"] == "=lo"
    assert own["TORCH_NCCL_NONBLOCKING_TIMEOUT"] == "60"
    assert (own["NCCL_RUNTIME_CONNECT"], own["TORCH_NCCL_BLOCKING_WAIT"]) == ("1", "1")
    monkeypatch.setattr(os, "environ", own := {"NCCL_SOCKET_IFNAME": "ib0"})
    nccl.configure("127.0.0.1", 80)
    assert (own["NCCL_SOCKET_IFNAME"], own["NCCL_RUNTIME_CONNECT"]) == ("ib0", "0")
    assert own["TORCH_NCCL_NONBLOCKING_TIMEOUT"] == "80"
