"""Callback sequences for test_plugin_abi.py."""

import os
import threading
import time

import abi_driver as abi
from abi_driver import Op, gpu_now, wait_until


def in_thread(body):
    thread = threading.Thread(target=body)
    thread.start()
    thread.join()


def mixed(plugin):
    comm = plugin.comm(0xFEDCBA9876543210, rank=1, size=4, nodes=2)
    comm.run(comm.enqueue(Op("AllReduce", 1000, "ncclBfloat16", tag=77)), 7000)
    comm.run(comm.enqueue(Op("Reduce", 3, root=2)), 7000)
    pair = Op("Send", 10, peer=2, channels=1), Op("Recv", 20, peer=0, channels=1)
    comm.enqueue(*pair)
    comm.report(pair[1], *comm.run(pair[0], 7000))
    comm.run(comm.enqueue(Op("AllReduce", 1, "Unknown")), 7000)
    return plugin.mask


def all_reduces(plugin, number=3, rank=0):
    plugin.comm(rank=rank, size=8).all_reduces(number)
    return plugin.mask


def under_another_library(plugin, library):
    plugin.pose_as(library)
    return all_reduces(plugin)


def nvls(plugin):
    comm = plugin.comm(size=8)
    for op in ("AllReduce", "ReduceScatter", "AllGather"):
        comm.all_reduces(1, op=op, algo="NVLS")
    comm.all_reduces(1, algo="NVLS_TREE")


def dtypes(plugin, names):
    comm = plugin.comm()
    for name in names:
        comm.all_reduces(1, dtype=name)


def odd_strings(plugin):
    comm = plugin.comm(name=b'a "b"\n\\ </script> \xff' + b"x" * 1000)
    comm.all_reduces(2, op='New"Op\x1b\udcff', algo="A" * 500, proto="", count=2**64 - 1, dtype=None)
    for number in range(300):
        comm.all_reduces(1, algo=f"algo{number}")


def odd_events(plugin):
    comm, closed = plugin.comm(), plugin.comm(2)
    old = comm.enqueue(Op())
    stamps = comm.run(old)
    closed.finalize()
    closed.finalize()
    closed.all_reduces(1)
    strangers = [0, 1, 2**64 - 1, id(comm), comm.context ^ 1 << 40, old.handle ^ 1 << 55]
    for stranger in strangers:
        plugin.finalize(stranger)
        for kind in [*(1 << bit for bit in range(16 if plugin.abi >= 5 else 8)), 0, 3, 255]:
            plugin.stop(plugin.start(stranger, kind, stranger))
    for handle in [*strangers, old.call, old.handle, *old.channel_handles.values()]:
        for state in (-1, *range(33), 2**31 - 1):
            plugin.state(handle, state)
        plugin.stop(handle)
    comm.report(old, *stamps)
    comm.all_reduces(1)


def symmetric(plugin):
    comm = plugin.comm()
    options = {"symmetric": True, "variant": "AllReduce_AGxLL_R", "algo": "AGxLL_R", "proto": ""}
    comm.run(comm.enqueue(Op(channels=4, **options), Op(count=5, channels=0, **options)), 9000)
    with comm.group():
        captured = comm.call(Op(channels=4, **options), captured=True)
    comm.hand_over(captured)


def calls_without_launch(plugin):
    """Symmetric kernels on 2.28 to 2.30, a copy-engine collective, and a send to self in place."""
    comm = plugin.comm()
    comm.all_reduces(1)
    with comm.group():
        comm.call(Op(count=2))
    comm.all_reduces(1)
    with comm.group():
        call = comm.call(Op("AlltoAll", 100)).call
        plugin.stop(plugin.start(comm.context, abi.CE_COLL, call, [(32, "Q", "AlltoAll")]))
    with comm.group(2):
        comm.call(Op("Send", 7))
        comm.call(Op("Recv", 7))
        pair = comm.call(Op("Send", peer=1)), comm.call(Op("Recv", peer=1))
        comm.launch_kernel()
        comm.hand_over(*pair)
    comm.report(pair[1], *comm.run(pair[0]))
    wait_until(lambda: len(plugin.lines("op")) == 8)


def late_launch(plugin, how):
    comm = plugin.comm()
    comm.all_reduces(1)
    with comm.group(3 if how == "nested" else 2):
        ops = comm.call(Op()), comm.call(Op("Send", peer=1))
        if how == "host_function":
            comm.launch_kernel()
    wait_until(lambda: len(plugin.lines("pending")) >= 2)
    in_thread(lambda: comm.hand_over(*ops))
    for op in ops:
        comm.run(op)


def stuck_connecting(plugin):
    comm = plugin.comm()
    with comm.group():
        comm.call(Op("Send", 5))
        wait_until(lambda: plugin.lines("pending"))
        print("null", flush=True)
        os._exit(0)


def replays(plugin, eager_call_first):
    """An eager call races with a replay that the program launched before it."""
    comm = plugin.comm()
    with comm.group():
        captured = comm.call(Op(count=1), captured=True)
    eager = Op(count=2)

    def call():
        with comm.group():
            comm.call(eager)
            comm.launch_kernel()

    def replay():
        in_thread(lambda: comm.hand_over(captured))
        comm.run(captured)

    for action in (call, replay) if eager_call_first else (replay, call):
        action()
    in_thread(lambda: comm.hand_over(eager))
    comm.run(eager)


def replays_without_kernel_events(plugin):
    comm = plugin.comm()
    with comm.group():
        captured = comm.call(Op(count=1), captured=True)
        comm.hand_over(captured)
    in_thread(lambda: comm.hand_over(captured))
    comm.all_reduces(1)


def broadcast(plugin):
    comm = plugin.comm()
    comm.all_reduces(1)
    with comm.group():
        comm.call(Op("Broadcast", root=1))
    masks = [plugin.mask]
    plugin.comm(2)
    comm.all_reduces(1)
    return [*masks, plugin.mask]


def broadcasts_in_groups(plugin, groups, depth, captured=False):
    comm = plugin.comm()
    for roots in groups:
        with comm.group(depth):
            for root in roots:
                comm.call(Op("Broadcast", root=root), captured=captured)
    return plugin.mask


def broadcast_after(plugin, earlier):
    comm = plugin.comm(rank=1)
    if earlier == "capture":
        with comm.group():
            comm.call(Op(), captured=True)
    else:
        comm.enqueue(Op("Send", peer=earlier), Op("Recv", peer=earlier))
    with comm.group():
        comm.call(Op("Broadcast"))
    return plugin.mask


def lines_while_running(plugin):
    plugin.comm().all_reduces(2)
    wait_until(lambda: len(plugin.lines("op")) == 2)


def lost_start(plugin, channels, more):
    """NCCL misses a start, and sends the end to a handle that it had kept."""
    comm = plugin.comm()
    earlier = comm.enqueue(Op(channels=channels))
    comm.run(earlier)
    op = comm.enqueue(Op(channels=channels))
    _, end = comm.run(op, 9000, range(1, channels))
    comm.end_channel(earlier, 0, end)
    comm.all_reduces(more)
    wait_until(lambda: len(plugin.lines("op")) == 2 + more)


def lost_end(plugin):
    comm = plugin.comm()
    comm.report(comm.enqueue(Op()), gpu_now(), None)
    comm.all_reduces(2)
    wait_until(lambda: len(plugin.lines("op")) == 3)


def bad_stamps(plugin, kind):
    comm = plugin.comm()
    comm.all_reduces(2)
    op, now = comm.enqueue(Op()), gpu_now()
    stamps = {
        "zero": (0, 0),
        "reversed": (now, now - 1),
        "future": (now + 10**12, now + 10**12 + 5),
        "huge": (now, 2**64 - 1),
    }
    comm.report(op, *stamps[kind])
    comm.all_reduces(2)


def channels_far_apart(plugin, distances):
    """Two channels work for 10 ns each. At each distance, first the earlier and then the later one is channel 0."""
    cases = [lags for distance in distances for lags in ((0, distance), (distance, 0))]
    comms = [plugin.comm() for _ in cases]
    ops = [comm.enqueue(Op()) for comm in comms]
    began = gpu_now()
    wait_until(lambda: gpu_now() > began + max(distances) + 10)
    for comm, op, lags in zip(comms, ops, cases):
        for channel, lag in enumerate(lags):
            comm.start_channel(op, channel, began + lag)
        for channel, lag in enumerate(lags):
            comm.end_channel(op, channel, began + lag + 10)


def stamps_of_predecessors(plugin):
    comm, began = plugin.comm(), time.monotonic()
    comm.all_reduces(20)  # the plugin learns the GPU's clock from the quickest report, and any one may be slow
    for number in range(20):
        time.sleep(0.002)
        unreported = gpu_now(), gpu_now()
        # The first two decide. However slow the machine is, they must be older than a slewed clock could explain.
        time.sleep(0.002 + (time.monotonic() - began if number < 2 else 0))
        comm.report(comm.enqueue(Op()), *unreported)


def unseen_replay(plugin, more):
    """On 2.27, a replay that NCCL fails to count reads an old slot, and later operations their predecessor's."""
    comm = plugin.comm()
    ops = [comm.enqueue(Op()) for _ in range(5 + more)]
    stamps = [comm.run(op) for op in ops[:3]]
    comm.report(ops[3], *stamps[1])
    for op in ops[4:]:
        comm.run(op, 777)


def slewed_clock(plugin, rate):
    """chrony makes the host's clock run up to 8% fast or slow."""
    comm, began = plugin.comm(), gpu_now()
    for _ in range(12):
        op = comm.enqueue(Op())
        start = began + round((gpu_now() - began) * rate)
        time.sleep(0.0001)
        comm.report(op, start, start + 5000)
        time.sleep(0.02)


def one_channel_hangs(plugin, ending):
    comm = plugin.comm(name=b"data")
    op = comm.enqueue(Op(count=12345))
    comm.enqueue(Op())
    start = gpu_now()
    comm.report(op, start, None)
    comm.end_channel(op, 0, start + 1)
    wait_until(lambda: plugin.lines("note") and len(plugin.lines("heartbeat")) > 1)
    if ending == "abort":
        comm.finalize()


def unknown_channel_count(plugin):
    comm = plugin.comm()
    comm.run(comm.enqueue(Op("AllGather", channels=0, algo="NVLS")), 6000, [2, 3, 4])
    wait_until(lambda: plugin.lines("op"))


def repeated_id(plugin):
    for _ in range(3):
        comm = plugin.comm(5)
        comm.all_reduces(1)
        comm.finalize()


def two_ranks(plugin):
    for comm in [plugin.comm(rank=rank) for rank in range(2)]:
        comm.all_reduces(1 + comm.rank)


def owner_of_a_transfer(plugin):
    comm = plugin.comm()
    comm.all_reduces(4)
    op = comm.enqueue(Op("Send", peer=1))
    comm.run(op)
    return [comm.context, op.handle]


def carrier_of_transfers(plugin, context, parent):
    comm = plugin.comm(rank=1)
    for owner, operation in ((context, parent), (context, 0), (comm.context, 0x7F00DEADBEE0), (0x7F00AAAA0000, 1)):
        transfer = comm.start_transfer(operation, peer=6, context=owner)
        comm.step(transfer, 0, [abi.SEND_GPU_WAIT, abi.SEND_WAIT], 1024)
        plugin.stop(transfer)


def steps(plugin):
    comm = plugin.comm()
    op = comm.enqueue(Op())
    send, receive = comm.start_transfer(op.handle, channel=1), comm.start_transfer(op.handle, send=False)
    for number in range(6):
        step = comm.step(send, number, [abi.SEND_GPU_WAIT], 999, stop=False)
        time.sleep(0.001)
        for _ in range(3):
            plugin.state(*((step, abi.SEND_PEER_WAIT, 999) if plugin.abi >= 4 else (send, 1, 0)))
        time.sleep(0.002)
        plugin.state(*((step, abi.SEND_WAIT, 100) if plugin.abi >= 4 else (send, 3, 100 * (number + 1))))
        plugin.state(step, abi.SEND_WAIT)
        time.sleep(0.003)
        plugin.stop(step)
    for number in range(6):
        comm.step(receive, number, [], stop=False)  # the network refuses it at first
        comm.step(receive, number, [abi.RECV_WAIT, abi.RECV_FLUSH_WAIT, abi.RECV_GPU_WAIT], 50, stop=number % 3 != 0)
    plugin.state(receive, 7, 300)
    for transfer in (send, receive, send):
        plugin.stop(transfer)
    comm.run(op)


def stuck_transfers(plugin):
    comm = plugin.comm()
    op = comm.enqueue(Op(channels=4))
    states = [abi.SEND_GPU_WAIT, abi.SEND_PEER_WAIT, abi.SEND_WAIT]
    transfers = [comm.start_transfer(op.handle, channel=channel) for channel in range(4)]
    handles = [comm.step(transfers[channel], 0, states[: channel + 1], 64, stop=False) for channel in range(3)]
    wait_until(lambda: len(plugin.lines("net")) == 3)
    plugin.stop(handles[2])
    plugin.stop(transfers[2])
    comm.run(op)


def calls_until_digests(plugin, digests):
    comm = plugin.comm()
    while len(plugin.lines("digest")) < digests:
        comm.all_reduces(100)


def queue_moves_and_stops(plugin):
    """The host stays 20 calls ahead of the GPU. Returns the call of a `queued` line, and the first that never ran."""
    comm, queue, calls = plugin.comm(), [], 0
    while not plugin.lines("queued"):
        for _ in range(20):
            queue.append(comm.enqueue(Op(count=(calls := calls + 1))))
            if len(queue) > 20:
                comm.run(queue.pop(0))
    wait_until(lambda: {line["order"] for line in plugin.lines("pending")} >= set(range(calls - 20, calls)))
    return plugin.lines("queued")[0]["newest"][0], calls - 20
