"""Jobs in which some ranks are late, for test_stragglers.py and test_report.py."""

import time

GRID_WORK_S = 0.01  # in each step


def grid(job, steps, delay_s, late=(), on_gpu=False, name=None):
    """Tensor groups of two ranks, and two data groups across them. Step n delays rank late[n % len(late)]."""
    tensor = job.world.split(job.rank // 2, name or f"tensor-{job.rank // 2}")
    data = job.world.split(job.rank % 2, f"data-{job.rank % 2}")
    for step in range(steps):
        delayed = late and late[step % len(late)] == job.rank
        if delayed and not on_gpu:
            time.sleep(delay_s)
        job.compute(GRID_WORK_S / 2 + (delay_s if delayed and on_gpu else 0))
        tensor.all_reduce(1 << 14)
        job.compute(GRID_WORK_S / 2)
        data.all_reduce(1 << 16)
        job.sync()


def pipeline(job, steps, delay_s, late=None):
    """One stage a rank, forwards and then backwards, with nothing but Send and Recv."""
    for _ in range(steps):
        for direction in (1, -1):
            if 0 <= job.rank - direction < job.size:
                job.world.recv(4096, job.rank - direction)
            job.compute(0.003 + (delay_s if job.rank == late and direction == 1 else 0))
            if 0 <= job.rank + direction < job.size:
                job.world.send(4096, job.rank + direction)
        job.sync()


def slow_sender(job, slow, wire_s, calls):
    """A ring leaves each node through its last member, so this order makes the even ranks the senders."""
    ring = job.world.split(0, "ring", key=job.rank ^ 1)
    job.set_wire_time(wire_s * (2 if job.rank == slow else 1))
    for _ in range(calls):
        ring.all_reduce(1 << 14)
        job.sync()


def exchange_tokens(job, count, share_of, back=False):
    """An all-to-all in which rank r receives `share_of(r)` times `count` from every rank, or sends that back."""
    with job.group():
        for peer in range(job.size):
            job.world.send(count * share_of(job.rank if back else peer), peer, "bfloat16")
            job.world.recv(count * share_of(peer if back else job.rank), peer, "bfloat16")


def popular_experts(job, busy, tokens=3):
    """Rank `busy` gets `tokens` times the others' tokens, and computes three times as long."""
    for _ in range(15):
        for _ in range(2):
            job.compute(0.005)
            exchange_tokens(job, 65_536, lambda rank: tokens if rank == busy else 1)
            job.compute(0.03 if job.rank == busy else 0.01)
            exchange_tokens(job, 65_536, lambda rank: tokens if rank == busy else 1, back=True)
        job.world.all_reduce(262_144)
        job.sync()


def one_heavy_pair(job):
    """All-to-alls with shares of 1 MiB, but 64 MiB from rank 0 to rank 1, and 48 MiB from rank 3 to itself."""
    for _ in range(7):
        with job.group():
            for peer in range(job.size):
                for call, way in ((job.world.send, (job.rank, peer)), (job.world.recv, (peer, job.rank))):
                    call({(0, 1): 64, (3, 3): 48}.get(way, 1) << 20, peer, "int8")
        job.sync()
