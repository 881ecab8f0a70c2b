"""Jobs in which some ranks are late, for test_stragglers.py and test_report.py."""

import time


def grid(job, steps, delay_s, late=(), on_gpu=False, name=None):
    """Tensor groups of two ranks, and two data groups across them. Step n delays rank late[n % len(late)]."""
    tensor = job.world.split(job.rank // 2, name or f"tensor-{job.rank // 2}")
    data = job.world.split(job.rank % 2, f"data-{job.rank % 2}")
    for step in range(steps):
        delayed = late and late[step % len(late)] == job.rank
        if delayed and not on_gpu:
            time.sleep(delay_s)
        job.compute(0.005 + (delay_s if delayed and on_gpu else 0))
        tensor.all_reduce(1 << 14)
        job.compute(0.005)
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
