"""Seeded random programs that are correct, and mix all the calls that upset NCCL's profiler events."""

import random

from scenarios_healthy import wait_until_the_trace_rests

SIZES = (1, 1000, 100_000)


class Program:
    """Every rank draws the same numbers. Each call gets a size of its own, by which the truth can be matched."""

    def __init__(self, job, seed, careful, nodes):
        self.job, self.dice, self.careful = job, random.Random(seed), careful
        self.serial, self.graphs, self.nodes = 0, [], nodes
        self.shares = self.dice.random() < 0.5
        by_parity = self.dice.random() < 0.5
        self.parent = job.world.split(0, share=self.shares)
        self.comms = [self.parent, self.parent.split(job.rank % 2 if by_parity else job.rank // 2, share=self.shares)]

    def count(self):
        self.serial += 1
        return self.dice.choice(SIZES) * self.dice.randint(1, 4) * 4 + self.serial

    def collective(self, comm):
        self.dice.choice([comm.all_reduce, comm.all_gather, comm.reduce_scatter])(self.count())

    def reduce(self, comm):
        comm.reduce(self.count(), self.dice.randrange(comm.size))

    def broadcast(self, comm):
        comm.broadcast(self.count(), self.dice.randrange(comm.size))

    def grouped_broadcasts(self, comm):
        with self.job.group():
            for root in range(comm.size):
                comm.broadcast(self.count(), root)

    def fused(self, comm):
        with self.job.group():
            for _ in range(3):
                self.collective(comm)

    def ring(self, comm):
        count = self.count()
        with self.job.group():
            comm.send(count, (comm.rank + 1) % comm.size)
            comm.recv(count, (comm.rank - 1) % comm.size)

    def all_to_all(self, comm):
        comm.all_to_all(self.count())

    def uneven_all_to_all(self, comm):
        shares = [
            [self.dice.choice([0, self.count(), self.count()]) for _ in range(comm.size)] for _ in range(comm.size)
        ]
        skips_empty = self.dice.random() < 0.5  # PyTorch has done both
        with self.job.group():
            for peer in range(comm.size):
                if shares[comm.rank][peer] or not skips_empty:
                    comm.send(shares[comm.rank][peer], peer)
                if shares[peer][comm.rank] or not skips_empty:
                    comm.recv(shares[peer][comm.rank], peer)

    def replay(self, comm):
        if self.shares and self.nodes > 1 and self.job.version < 22700:
            return  # with or without a plugin, NCCL then mixes up the transfers of the communicators that share
        if self.nodes > 1 and 22400 <= self.job.version < 22700:
            return  # with or without a plugin, two of NCCL's threads can then post the same transfer, and it hangs
        if len(self.graphs) < 3 and (not self.graphs or self.dice.random() < 0.3):
            if self.careful and self.job.version < 23200:
                self.job.sync()
            call = self.dice.choice([self.collective, self.collective, self.ring, self.broadcast, self.all_to_all])
            self.graphs.append(self.job.capture(lambda: call(comm)))
        self.job.replay(self.dice.choice(self.graphs))

    def run(self, calls):
        upsetting = [self.broadcast, self.grouped_broadcasts, self.all_to_all, self.uneven_all_to_all, self.replay]
        actions = [
            self.collective,
            self.reduce,
            self.fused,
            self.ring,
            *self.dice.sample(upsetting, self.dice.randint(1, 5)),
        ]
        for _ in range(calls):
            if self.dice.randrange(10 * self.job.size) == self.job.rank:
                self.job.compute(0.003)
            self.dice.choice(actions)(self.dice.choice(self.comms))
            if self.dice.random() < 0.3:
                self.job.sync()
        self.job.sync()
        for graph in self.graphs:
            self.job.drop_graph(graph)
        if self.careful and self.shares:
            wait_until_the_trace_rests(self.job)
        if self.nodes > 1:
            self.job.barrier()  # or a rank may close its sockets while a peer still reads them
        self.job.destroy_all()


def random_program(job, seed, nodes, calls=30, careful=False):
    """`careful` changes nothing but to avoid the two faults at destroy in docs/reference/nccl-releases.md."""
    Program(job, seed, careful, nodes).run(calls)
