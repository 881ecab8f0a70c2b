"""A model of NCCL's 64-slot stamp ring, for test_plugin_stamps.py.

The host, the GPU and the polling thread advance in a seeded random order, so the model reaches leads and lags that a
job on the stand-in reaches only by luck. Each operation's count is its index, and the scenario returns the truth.
"""

import random
from collections import defaultdict, deque
from dataclasses import dataclass, field

from abi_driver import Op, gpu_now

SLOTS = 64
P2P_CHANNELS = 8


@dataclass
class Channel:
    started: list = field(default_factory=lambda: [(0, 0)] * SLOTS)
    ended: list = field(default_factory=lambda: [(0, 0)] * SLOTS)
    gpu_count: int = 0
    host_count: int = 0


class Model:
    def __init__(self, plugin, size):
        self.comm, self.spread = plugin.comm(rank=1, size=size), plugin.abi == 4
        self.channels = defaultdict(Channel)
        self.kernels, self.steps = deque(), iter(())
        self.queues = defaultdict(deque)
        self.truth = []

    def new_op(self, name, channels, peer=0):
        self.truth.append([])
        return Op(name, len(self.truth) - 1, peer=peer, channels=channels)

    def launch(self, batches):
        """A batch is a list of items, each some operations and their channels."""
        items = [item for batch in batches for item in batch]
        self.comm.enqueue(*(op for ops, _ in items for op in ops))
        self.kernels.append(batches)
        for ops, channels in items:
            if ops[0].is_p2p and ops[0].peer == self.comm.rank and self.comm.plugin.abi <= 6:
                continue  # the fault: the host does not count it
            for channel in channels:
                self.channels[channel].host_count += 1
                for op in ops:
                    self.queues[channel, op.op == "Recv"].append([op, self.channels[channel].host_count, False])

    def all_reduces(self, *shapes):
        self.launch([[([self.new_op("AllReduce", len(channels))], channels)] for channels in shapes])

    def all_to_all(self, parts):
        def reverse(number):
            return int(f"{number:03b}"[::-1], 2)

        items, size, rank = [], self.comm.size, self.comm.rank
        for turn in range(size):
            offsets = [turn + reverse(part) if self.spread else reverse(turn) + part for part in range(parts)]
            ops = [self.new_op("Send", parts, (rank + turn) % size), self.new_op("Recv", parts, (rank - turn) % size)]
            items.append((ops, [offset % P2P_CHANNELS for offset in offsets]))
        self.launch([items])

    def run_kernel(self, batches):
        for batch in batches:
            for ending in (False, True):
                stamp = gpu_now()
                counts = {number: channel.gpu_count for number, channel in self.channels.items()}
                for ops, channels in batch:
                    for number in channels:
                        channel, counts[number] = self.channels[number], counts.get(number, 0) + 1
                        (channel.ended if ending else channel.started)[counts[number] % SLOTS] = counts[number], stamp
                        channel.gpu_count += ending
                    for op in ops:
                        self.truth[op.count].append(stamp)
                yield True

    def step_gpu(self):
        while not next(self.steps, False):
            if not self.kernels:
                return False
            self.steps = self.run_kernel(self.kernels.popleft())
        return True

    def poll(self):
        """One turn of NCCL's loop. It takes any counter at or above the one that it waits for."""
        moved = False
        for (number, _), queue in self.queues.items():
            if not queue:
                continue
            op, wanted, started = queue[0]
            channel = self.channels[number]
            counter, stamp = (channel.ended if started else channel.started)[wanted % SLOTS]
            if counter < wanted:
                continue
            moved = queue[0][2] = True
            (self.comm.end_channel if started else self.comm.start_channel)(op, number, stamp)
            if started:
                queue.popleft()
        return moved

    def sync(self):
        while self.poll() or self.step_gpu():
            pass

    def finish(self):
        self.sync()
        return [end - start for start, end in self.truth]


def lap(plugin, operations):
    model = Model(plugin, 2)
    for phase in range(3):
        for _ in range(operations if phase == 1 else 10):
            model.all_reduces(range(2))
        while phase == 1 and model.step_gpu():
            pass
        model.sync()
    return model.finish()


def host_far_ahead(plugin):
    model = Model(plugin, 2)
    for _ in range(600):
        model.all_reduces(range(2))
    return model.finish()


def experts(plugin, steps, parts, channels):
    model = Model(plugin, 4)
    for _ in range(steps):
        model.all_to_all(parts)
        model.all_reduces(range(channels))
        model.sync()
    return model.finish()


def random_job(plugin, seed):
    dice = random.Random(seed)
    model = Model(plugin, dice.choice([2, 4, 8]))
    self_sends, parts, lag = dice.choice([0, 0.03, 0.5]), dice.choice([1, 2, 8]), dice.choice([2, 30, 400])
    for _ in range(12):
        for _ in range(dice.choice([1, 5, 70])):
            if dice.random() < self_sends:
                model.all_to_all(parts)
            else:
                shapes = [range(first, dice.randint(first + 1, 4)) for first in dice.choices([0, 0, 2], k=2)]
                model.all_reduces(*shapes[: dice.choice([1, 1, 2])])
        for _ in range(dice.randrange(6)):
            for _ in range(dice.randrange(lag)):
                model.step_gpu()
            for _ in range(dice.randrange(300)):
                if dice.random() < 0.05:
                    model.step_gpu()
                model.poll()
        if dice.random() < 0.4:
            model.sync()
    return model.finish()
