"""Jobs that go on when the test says so, for test_live.py."""

import time


def in_rounds(job, rounds, steps):
    """Each round makes a new communicator, and 4 calls a step: two AllReduces and a Send each way."""
    for number in range(rounds):
        job.wait_until(lambda name=f"round-{number}": job.signalled(name))
        late = job.world.split(0, f"late-{number}")
        for _ in range(steps):
            job.world.all_reduce(1024)
            late.all_reduce(256)
            with job.group():
                job.world.send(512, 1 - job.rank)
                job.world.recv(512, 1 - job.rank)
            job.sync()
        job.signal(f"done-{number}-{job.rank}")
    job.wait_until(lambda: job.signalled("end"))


def one_holds_back(job, culprit):
    job.world.all_reduce(1024)
    job.sync()
    if job.rank == culprit:
        job.wait_until(lambda: job.signalled("go"))
    job.world.all_reduce(2048)
    job.sync()
    job.hang()


def behind_busy_gpus(job):
    job.world.all_reduce(1024)
    job.sync()
    job.freeze_gpu()
    job.world.all_reduce(1024)
    job.hang()


def always_late(job, culprit):
    while True:
        if job.rank == culprit:
            time.sleep(0.06)
        job.world.all_reduce(1024)
        job.sync()
