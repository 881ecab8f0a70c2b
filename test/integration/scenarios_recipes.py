"""The user's program in test_recipes.py. Run as a script, it moves onto the stand-in's GPU of its launcher's rank."""

import json
import os

STEPS = 5
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "WORKER")


def train(job):
    for _ in range(STEPS):
        job.world.all_reduce(1 << 20)
        job.sync()
    job.destroy_all()


if __name__ == "__main__":
    rank = next(os.environ[name] for name in RANK_VARIABLES if name in os.environ)
    os.environ.update(CPUGPU_RANK=rank, CPUGPU_DEVICE=rank, CPUGPU_GPUS="1", LD_PRELOAD=os.environ["RANK_PRELOAD"])
    os.execv(json.loads(os.environ["RANK_COMMAND"])[0], json.loads(os.environ["RANK_COMMAND"]))
