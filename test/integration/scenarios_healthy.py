"""Jobs in which nothing goes wrong, neither in the program nor in NCCL."""

import glob
import os
import time

from cpu_gpu.rank import DTYPES, DTYPES_FROM_2_24

MIB = 1 << 20


def wait_for_trace(job):
    """Waits until all that has run is in the trace, and so until NCCL has read all its stamps."""

    def lines(pattern, mark):
        total = 0
        for path in glob.glob(pattern):
            with open(path) as file:
                total += file.read().count(mark)
        return total

    job.call("cudaDeviceSynchronize")
    job.barrier()
    ran = lines(f"{os.environ['CPUGPU_DIR']}/truth-*", "\n")
    job.wait_until(lambda: lines("nccl-traces/*.jsonl", '"type":"op"') >= ran)


def wait_until_the_trace_rests(job):
    """For jobs whose traces do not hold all that has run: waits for each rank's next heartbeat."""

    def beats():
        counts = []
        for path in sorted(glob.glob("nccl-traces/*.jsonl")):
            with open(path) as file:
                counts.append(file.read().count('"type":"heartbeat"'))
        return counts

    job.barrier()
    before = beats()
    job.wait_until(lambda: all(now > then for now, then in zip(beats(), before)))


def finish(job):
    wait_for_trace(job)  # NCCL may drop the last stamps at destroy
    job.destroy_all()


def mixed_calls(rank, size):
    """(communicator, method, count, dtype, peer or root) of each call; a list of them is one group."""
    return [
        ("world", "all_reduce", 4 * MIB, "float32", None),
        ("world", "all_gather", MIB, "bfloat16", None),
        ("pair", "all_reduce", 1, "uint8", None),
        ("world", "reduce_scatter", MIB + 1, "float16", None),
        ("world", "reduce", 1000, "float64", size - 1),
        [("world", "send", MIB, "int32", (rank + 1) % size), ("world", "recv", MIB, "int32", (rank - 1) % size)],
        ("pair", "recv" if rank % 2 else "send", 3, "int64", 1 - rank % 2),
        ("pair", "send" if rank % 2 else "recv", 0, "int8", 1 - rank % 2),
        # NCCL runs a group's collectives in an order of its own.
        [
            ("world", "all_reduce", 256, "float32", None),
            ("world", "all_gather", 7, "int64", None),
            ("world", "all_reduce", MIB, "float32", None),
        ],
        ("world", "all_reduce", 5, "int32", None),
        ("world", "broadcast", MIB, "int64", 1),
    ]


def mixed(job, ending="destroy"):
    comms = {"world": job.world, "pair": job.world.split(job.rank // 2, "pair")}

    def call(comm, method, count, dtype, other):
        getattr(comms[comm], method)(count, *([] if other is None else [other]), dtype)

    for entry in mixed_calls(job.rank, job.size):
        if isinstance(entry, tuple):
            call(*entry)
            continue
        with job.group():
            for member in entry:
                call(*member)
    job.sync()
    if ending == "destroy":
        job.destroy_all()
    elif ending == "finish":
        finish(job)


def all_reduces(job, calls=10, count=MIB):
    for _ in range(calls):
        job.world.all_reduce(count)
        job.sync()
    job.destroy_all()


def every_dtype(job):
    for dtype in DTYPES:
        job.world.all_reduce(1024, dtype)
    for dtype in DTYPES_FROM_2_24 if job.version >= 22400 else ():  # the stand-in's GPU is too old to reduce these
        (job.world.recv if job.rank else job.world.send)(1024, 1 - job.rank, dtype)
    job.destroy_all()


def one_thread_for_all_gpus(job, gpus):
    comms = job.init_all(gpus)
    for _ in range(5):
        with job.group():
            for comm in comms:
                comm.all_reduce(MIB)
        for comm in comms:
            job.sync(comm.stream)
    finish(job)


def communicators_come_and_go(job):
    """A child outlives the parent whose proxy thread it shares; then NCCL unloads the plugin and loads it again."""
    parent = job.world.split(0, share=True)
    child = parent.split(0, share=True)
    for comm in (job.world, parent, child):
        comm.all_reduce(MIB)
        wait_for_trace(job)  # or a shared thread of NCCL could go on polling the freed stamps
        job.barrier()
        comm.destroy()
    job.new_world().all_reduce(2 * MIB)
    job.destroy_all()


def calls_that_run_nothing(job):
    job.world.all_reduce(1)
    job.world.all_reduce(0)
    job.world.split(job.rank).all_reduce(MIB)
    job.world.all_reduce(2)
    job.destroy_all()


def tagged(job, tags):
    for tag in tags:
        job.world.tagged_all_reduce(MIB, tag)
    job.destroy_all()


def two_streams(job):
    other = job.new_world("other").on(job.new_stream())
    for comm in (job.world, other):
        comm.all_reduce(1)
    job.compute(0.02)
    job.world.all_reduce(MIB)
    other.all_reduce(2 * MIB)
    finish(job)


def one_rank_late(job, steps):
    for _ in range(steps):
        if job.rank == 2:
            time.sleep(0.03)
        job.world.all_reduce(256 * MIB)
        job.world.all_gather(64 * MIB)
        job.world.reduce_scatter(64 * MIB)
        job.world.reduce(256 * MIB, root=0)
        job.world.broadcast(256 * MIB, root=3)
        (job.world.recv if job.rank % 2 else job.world.send)(256 * MIB, job.rank ^ 1)
        job.sync()
    finish(job)


def fused_all_reduces(job, groups, calls):
    for _ in range(groups):
        with job.group():
            for _ in range(calls):
                job.world.all_reduce(16)
        job.sync()
    finish(job)


def broadcasts(job):
    for _ in range(9):
        job.world.all_reduce(1)
        job.world.broadcast(256 * MIB, root=0)
        job.sync()
    finish(job)


def all_to_alls(job, calls):
    for _ in range(calls):
        job.world.all_to_all(64 * MIB)
        job.sync()
    job.destroy_all()


def gather_and_scatter(job):
    for root_call, other_call in ((job.world.recv, job.world.send), (job.world.send, job.world.recv)):
        with job.group():
            for peer in range(job.size) if job.rank == 1 else ():
                root_call(MIB, peer)
            other_call(MIB, 1)
    job.destroy_all()


def reversed_splits(job):
    """Even and odd ranks each form a communicator, highest rank first, and pass data along it."""
    job.world.all_reduce(1)
    half = job.world.split(job.rank % 2, key=-job.rank)
    half.all_gather(1024)
    if half.rank > 0:
        half.recv(1024, half.rank - 1)
    if half.rank < half.size - 1:
        half.send(1024, half.rank + 1)
    job.destroy_all()


def named_groups(job, quads, pairs):
    """Two groups of four and four groups of two; `quads` and `pairs` hold their names."""
    comms = [job.world.split(job.rank // 4, quads[job.rank // 4]), job.world.split(job.rank % 4, pairs[job.rank % 4])]
    for _ in range(10):
        for comm in comms:
            comm.all_reduce(1024)
        job.sync()
    job.destroy_all()


def steps_across_nodes(job, steps, step_clock_by=0):
    for step in range(steps):
        if step == steps // 2 and job.rank >= job.size // 2:
            job.compute(0.01)  # the step falls inside the other node's operation
            job.step_wall_clock(step_clock_by)
        job.world.all_reduce(1024)
        job.sync()
        time.sleep(0.005)
    finish(job)


def traffic_across_nodes(job, wire_seconds):
    job.set_wire_time(wire_seconds[job.rank])
    for _ in range(4):
        job.world.all_reduce(MIB // 2)
        job.sync()
    (job.world.recv if job.rank >= job.size // 2 else job.world.send)(MIB // 2, (job.rank + job.size // 2) % job.size)
    finish(job)


def graph_replays(job, replays):
    job.world.all_reduce(1024)
    job.sync()
    graph = job.capture(lambda: [job.world.all_reduce(count * MIB) for count in (1, 2, 3)])
    for replay in range(1, replays + 1):
        job.replay(graph)
        job.sync()
        if replay % 20 == 0:
            wait_for_trace(job)  # or a starved proxy thread lets NCCL's 64 stamps be overwritten
    job.drop_graph(graph)
    job.destroy_all()
