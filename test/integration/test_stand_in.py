"""The stand-in itself, with no plugin: the other tests take its log for the truth."""

import collections
import time

import pytest
import scenarios_stand_in as scenarios

MIB = scenarios.MIB


@pytest.mark.parametrize(
    "options",
    [{}, {"nodes": 2, "gpus_per_process": 2, "blocking": False}],
    ids=["one node", "two nodes of one process, non-blocking"],
)
def test_logs_every_operation_of_every_rank(run_job, options):
    job = run_job(scenarios.every_operation, ranks=4, plugin=False, **options)
    expected = {
        ("AllReduce", 16 * MIB): 1,
        ("AllGather", 8 * MIB): 1,
        ("ReduceScatter", 8 * MIB): 1,
        ("Broadcast", 8 * MIB): 1,
        ("Reduce", 4 * MIB): 1,
        ("Send", 4 * MIB): 1,
        ("Recv", 4 * MIB): 1,
        ("Send", 4096): 4,
        ("Recv", 4096): 4,
        ("AllReduce", 1024): 2,
    }
    for rank in range(4):
        assert collections.Counter((op["op"], op["bytes"]) for op in job.truth(rank)) == expected
    first = job.truth(0)[0]
    modelled_ns = 10_000 + int(16 * MIB * 1.5 / 100)
    if options:
        assert any(op["net"] for op in job.truth())
        assert first["stop_ns"] - first["all_arrived_ns"] >= modelled_ns
    else:
        assert first["stop_ns"] - first["all_arrived_ns"] == modelled_ns


@pytest.mark.nccl(once=True)
def test_root_leaves_before_a_busy_gpu_arrives_and_a_mismatch_finishes(run_job):
    env = {"CPUGPU_ROOT_LEAVES_EARLY": 1, "CPUGPU_MISMATCHES_FINISH": 1}
    job = run_job(scenarios.slow_gpu_early_root_and_mismatch, env=env, plugin=False)
    (_, root, _), (before, receiver, mismatched) = job.truth(0), job.truth(1)
    assert receiver["start_ns"] - before["stop_ns"] >= 50e6
    assert root["stop_ns"] - root["start_ns"] == 10_000
    assert mismatched["finished"]


@pytest.mark.nccl(min="2.24", once=True)  # 2.23's proxy thread ignores an abort while a transfer is open
@pytest.mark.parametrize(("fault", "stuck_channels"), [("mismatch", {0, 1}), ("dead link", {1})])
def test_a_stalled_operation_lasts_until_the_abort(run_job, fault, stuck_channels):
    job = run_job(scenarios.stalls_then_aborts, nodes=2, args={"fault": fault}, plugin=False)
    for rank in range(2):
        healthy, stalled = job.truth(rank)
        assert healthy["finished"]
        assert not stalled["finished"]
        last = {channel["id"] for channel in stalled["channels"] if stalled["stop_ns"] - channel["stop_ns"] < 50e6}
        assert last == stuck_channels


def test_a_slow_wire_holds_up_the_whole_ring(run_job):
    job = run_job(scenarios.slow_wire, nodes=2, plugin=False)
    slices = max(transfer["steps"] for transfer in job.truth(1)[0]["net"] if transfer["dir"] == "send")
    for op in job.truth():
        assert op["stop_ns"] - op["all_arrived_ns"] >= slices * 4e6


@pytest.mark.nccl(once=True)
def test_each_node_has_its_own_wall_clock(run_job):
    began = time.time()
    job = run_job(scenarios.prints_its_clock, nodes=2, clock_offsets=[0, 3600], plugin=False)
    readings = sorted([float(word) for word in line.split()] for line in job.output.splitlines())
    for (_, before, after), offset in zip(readings, [0, 3600]):
        assert began <= before - offset <= after + 500 - offset <= time.time()
    assert len(readings) == 2
