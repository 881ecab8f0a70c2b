"""Jobs that show each thing the stand-in can play."""

import os
import time

MIB = 1 << 20


def every_operation(job):
    world = job.world
    world.all_reduce(4 * MIB)
    world.all_gather(MIB, "bfloat16")
    world.reduce_scatter(MIB, "float16")
    world.broadcast(MIB, root=1, dtype="int64")
    world.reduce(MIB, root=0)
    with job.group():
        world.send(MIB, (job.rank + 1) % job.size)
        world.recv(MIB, (job.rank - 1) % job.size)
    world.all_to_all(1024)
    graph = job.capture(lambda: world.all_reduce(256))
    job.replay(graph)
    job.replay(graph)
    job.sync()
    job.drop_graph(graph)
    job.destroy_all()


def slow_gpu_early_root_and_mismatch(job):
    job.world.all_reduce(1)
    if job.rank == 1:
        job.compute(0.05)
    job.world.broadcast(MIB, root=0)
    job.world.all_reduce(MIB + job.rank)
    job.destroy_all()


def stalls_then_aborts(job, fault):
    job.world.all_reduce(MIB)
    job.sync()
    if job.rank == 1 and fault == "dead link":
        job.cut_link([1])
    job.world.all_reduce(MIB + (job.rank if fault == "mismatch" else 0))
    job.barrier()
    job.world.abort_after(0.2).join()


def slow_wire(job):
    job.set_wire_time(0.004 if job.rank == 1 else 0)
    job.world.all_reduce(MIB // 4)
    job.destroy_all()


def prints_its_clock(job):
    before = time.time()
    job.step_wall_clock(-500)
    os.write(1, f"{job.rank} {before} {time.time()}\n".encode())
