"""A program that passes without the plugin passes with it, and the command finds no fault in it."""

import os

import pytest
import scenarios_nccl_faults as faults
import truth
from harness import CLI, CUDA_TIMER, NO_HIDDEN_BROADCAST
from scenarios_random import random_program

DEFAULT_TIMER = {"NCCL_PROFILER_TIMER": None}
WAYS = {
    "alone": {"env": DEFAULT_TIMER},
    "run": {"env": DEFAULT_TIMER, "plugin": False, "wrapper": [CLI, "run", "--"]},
    "cuda": {"env": CUDA_TIMER},
}
# The number of programs for each release. Each release gets other seeds.
PROGRAMS = int(os.environ.get("NCCL_PROFILER_TEST_PROGRAMS", 4))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("number", range(PROGRAMS))
def test_a_random_program_passes(run_job, nccl, number, way):
    under_stamps = way != "cuda" and nccl.at_least("2.28")
    nodes = 1 + number % 2
    args = {"seed": f"{nccl.version}-{number}", "nodes": nodes, "careful": under_stamps}
    job = run_job(random_program, ranks=4, nodes=nodes, args=args, **WAYS[way])
    assert truth.check_times(job)
    assert job.json("doctor")["findings"] == []


@pytest.mark.nccl(below="2.24")
@pytest.mark.parametrize("number", [49, 57])
def test_the_stand_in_plays_eager_calls_between_nodes_beside_a_graph(run_job, number):
    job = run_job(random_program, ranks=4, nodes=2, args={"seed": f"2.23.4-{number}", "nodes": 2})
    assert truth.check_times(job)


@pytest.mark.nccl("2.27")
def test_replays_that_only_some_ranks_see_are_no_fault(run_job):
    args = {"seed": "2.27.3-89", "nodes": 2}
    diagnosis = run_job(random_program, ranks=4, nodes=2, args=args, env=DEFAULT_TIMER).json("doctor")
    assert diagnosis["findings"] == []
    assert any("CUDA graph" in warning["message"] for warning in diagnosis["warnings"])


@pytest.mark.parametrize("nodes", [1, 2])
def test_an_uneven_all_to_all_passes_with_the_default_settings(run_job, nccl, nodes):
    job = run_job(faults.uneven_all_to_all, ranks=4, nodes=nodes, env=DEFAULT_TIMER)
    ops = truth.check(job)
    if not nccl.at_least("2.28"):
        assert truth.reasons(ops) == {"old_nccl"}
        assert {(line["level"], line["timer"]) for line in job.lines("header")} == {("calls", "none")}
        assert job.output.count("nvidia-nccl") == 1
        assert ("NCCL_PROFILER_TIMER=nccl" in job.output) == nccl.at_least("2.26")


@pytest.mark.nccl(min="2.26", below="2.28")
@pytest.mark.parametrize("setting", [{"NCCL_PROFILER_TIMER": "nccl"}, {"NCCL_PROFILER_LEVEL": "kernel"}])
def test_before_2_28_stamps_can_be_asked_for_and_are_the_risk_that_the_warning_says(start_job, setting):
    job = start_job(faults.uneven_all_to_all, ranks=4, env={**DEFAULT_TIMER, **setting, "NCCL_DEBUG": "WARN"})
    job.wait_until(lambda job: "Proxy append mismatch" in job.output and "uneven all-to-all" in job.output)


@pytest.mark.nccl(min="2.28")
def test_a_capture_behind_a_replay_passes_under_the_cuda_timer(run_job):
    job = run_job(faults.capture_behind_a_replay, env=CUDA_TIMER)
    eager = [op for op in truth.check_times(job) if op["count"] == 2 * faults.MIB]
    second_captures = [line for line in job.lines("capture") if line["graph"] == 1]
    assert max(line["call_ns"] for line in second_captures) < min(op["start_ns"] for op in eager)


@pytest.mark.nccl(min="2.29")
def test_where_a_broadcast_could_follow_the_first_capture_turns_stamps_off(run_job):
    job = run_job(faults.broadcast_between_replays, ranks=3)
    ops = truth.check_times(job)
    assert [op.get("untimed") for op in ops] == [None, "no_kernel_events", "after_capture", "after_capture"] * 3
    assert [(line["timer"], line["reason"]) for line in job.lines("coverage")] == [("none", "after_capture")] * 3
    diagnosis = job.json("doctor")
    assert diagnosis["findings"] == []
    assert "replays_not_visible" in {warning["kind"] for warning in diagnosis["warnings"]}
    assert "NCCL_ALLGATHERV_ENABLE=0" in job.output


@pytest.mark.nccl(min="2.29")
def test_with_the_setting_a_capture_leaves_stamps_on(run_job):
    job = run_job(faults.broadcast_between_replays, ranks=3, env=NO_HIDDEN_BROADCAST)
    assert sum("graph" in op for op in truth.check(job)) == 6
    assert job.lines("coverage") == []
    assert job.json("doctor")["findings"] == []


@pytest.mark.parametrize(("seed", "upsets"), [(157, []), (125, ["all-to-all"])])
@pytest.mark.nccl(min="2.29")
def test_programs_that_crashed_at_destroy_with_stamps_left_on(run_job, seed, upsets):
    args = {"seed": seed, "calls": 40, "upsets": [*upsets, "broadcast", "replay"]}
    job = run_job(faults.random_program, ranks=4, args=args)
    assert job.lines("capture")
    assert "Broadcast" in {op["op"] for op in truth.check_times(job)}
