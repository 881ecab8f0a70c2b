"""`stragglers` says what the step could be, and prices each cause. test/unit/stragglers checks the prices."""

import itertools

import pytest
import scenarios_stragglers as scenarios
from harness import cli_json, run_cli, true_ends
from made_traces import MS, US, save, world
from simulated import make_job

PIPELINE = {"ranks": 16, "tensor": 2, "pipeline": 4, "microbatches": 8, "compute_us": 3000, "steps": 20}


def kinds(verdict):
    return [cause["kind"] for cause in verdict["causes"]]


def words(*command):
    return " ".join(run_cli(*command).stdout.split())


@pytest.mark.parametrize(
    ("name", "kind", "ranks", "share"), [("AR", "slow_rank", [0], 0.49), ("ST", "uneven_stages", [6, 7], 0.15)]
)
def test_real_jobs_have_their_published_cause_and_share(optional_data, name, kind, ranks, share):
    verdict = cli_json("stragglers", optional_data("bytedance-stragglers") / name)
    first = verdict["causes"][0]
    assert (first["kind"], first["ranks"]) == (kind, ranks)
    assert (first["lost_share"], verdict["lost_share"]) == pytest.approx((share, share), abs=0.05)


def test_it_opens_with_the_step_and_the_ideal_and_then_the_causes_in_order(tmp_path):
    make_job(tmp_path, **PIPELINE, last_stage=2, straggler=1, delay_ms=15)
    verdict, text = cli_json("stragglers", tmp_path), words("stragglers", tmp_path)
    assert kinds(verdict) == ["uneven_stages", "slow_rank"]
    assert [cause["ranks"] for cause in verdict["causes"]] == [[12, 13, 14, 15], [1]]
    assert verdict["lost_share"] == pytest.approx(1 - verdict["ideal_step_s"] / verdict["step_s"])
    assert verdict["step_s"] == cli_json("summary", tmp_path)["step_s"]
    assert verdict["layout"] == {"stages": 4, "replicas": 2}
    assert text.startswith(" ".join([verdict["step_message"], *(cause["message"] for cause in verdict["causes"])]))
    assert "No straggler" not in text


def test_imbalance_that_moves_blames_no_rank(tmp_path):
    make_job(tmp_path, compute_us=3000, steps=40, imbalance=0.4)
    verdict = cli_json("stragglers", tmp_path)
    assert (kinds(verdict), verdict["causes"][0]["ranks"], verdict["stragglers"]) == (["moving_imbalance"], [], [])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"level": "calls"}, "needs GPU times"),
        ({"missing_file": 3}, "traces of all ranks"),
        ({"stale": "graph_replay"}, "needs GPU times"),
        ({"lost": 1, "lost_ops": 900}, "are lost"),
    ],
)
def test_what_cannot_be_replayed_gets_no_price(tmp_path, options, reason):
    make_job(tmp_path, **PIPELINE, last_stage=2, **options)
    verdict = cli_json("stragglers", tmp_path)
    assert (verdict["causes"], verdict.keys() & {"ideal_step_s", "lost_share"}) == ([], set())
    assert "cannot be told" in verdict["step_message"]
    assert reason in verdict["step_message"]


def made_grid(folder, misplaced=None, steps=10, late_steps=10, last_call_late_ms=0):
    """Steps of 10 ms, to the first of which rank 2 adds 40. `misplaced` is a start shown late: (rank, call, ms)."""
    traces = world(4)
    for rank, trace in enumerate(traces):
        trace.comm(2 + rank // 2, rank % 2, 2).comm(4 + rank % 2, rank // 2, 2)
        for step in range(steps):
            begin_ms, late_ms = 10 * step + 40 * min(step, late_steps), 40 * (step < late_steps)
            end_ms = 10 + late_ms + (last_call_late_ms if step == steps - 1 and rank % 2 == 1 else 0)
            tensor = (2 + rank // 2, 5 + late_ms * (rank == 2), 5 + late_ms * (rank >= 2))
            data = (4 + rank % 2, end_ms if rank >= 2 else 10, end_ms)
            for comm, start_ms, met_ms in (tensor, data):
                start = (begin_ms + start_ms) * MS
                off = misplaced[2] * MS if misplaced and misplaced[:2] == (rank, trace.calls) else 0
                trace.add("clock", time_ns=trace.clock(start + off), gpu_ns=start, error_ns=off + 2 * US)
                duration, call_ns = (met_ms - start_ms) * MS + 10 * US, trace.clock(start - US)
                trace.op(comm, "AllReduce", 4096, start + off, duration, stream=0, call_ns=call_ns)
        trace.beat((begin_ms + 200) * MS, "end")
    return save(folder, traces)


def gain_ms(verdict):
    assert "ideal_step_s" in verdict, verdict["step_message"]
    return 1000 * (verdict["step_s"] - verdict["ideal_step_s"])


@pytest.mark.parametrize("rank", range(4))
def test_a_first_start_that_was_placed_late_leaves_the_price(tmp_path, rank):
    """On a busy host the first stamps are seen late, and the plugin has no others yet to place them by."""
    for call, off_ms in itertools.product((0, 1), (0, 3, 8, 24, 60, 140)):
        verdict = cli_json("stragglers", made_grid(tmp_path / f"{call}-{off_ms}", misplaced=(rank, call, off_ms)))
        if rank == 0 and off_ms > 50 and "cannot be told" in verdict["step_message"]:
            continue  # the steps themselves are cut wrongly
        # Outside the replay, rank 0's starts bound the nine steps, and rank 2's show each of its delays.
        doubt_ms = {0: off_ms, 2: max(off_ms, 40)}.get(rank, 0) / 9
        assert gain_ms(verdict) == pytest.approx(40, abs=0.5 + doubt_ms), (call, off_ms)
        assert verdict["causes"][0]["ranks"] == [2]


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_a_correction_of_the_clock_is_not_taken_for_overlap(tmp_path, rank):
    verdict = cli_json("stragglers", made_grid(tmp_path, misplaced=(rank, 15, 8)))
    assert (gain_ms(verdict), verdict["replayed_steps"]) == (pytest.approx(40, rel=0.05), 9)


def test_first_steps_that_hold_pauses_are_not_skipped(tmp_path):
    verdict = cli_json("stragglers", made_grid(tmp_path, misplaced=(1, 6, 8), late_steps=5))
    assert "a replay of the job" in verdict["step_message"]
    assert gain_ms(verdict) == pytest.approx(4 * 40 / 9, rel=0.05)


def test_a_rank_that_was_late_only_in_the_skipped_steps_keeps_its_cost(tmp_path):
    verdict = cli_json("stragglers", made_grid(tmp_path, misplaced=(1, 40, 400), steps=3000, late_steps=12))
    assert f"a replay of the last {verdict['replayed_steps']:,} steps" in verdict["step_message"]
    (straggler,) = verdict["stragglers"]
    assert (straggler["rank"], straggler["cost_s"]) == (2, pytest.approx(11 * 0.04, rel=0.1))


def test_a_partner_that_is_late_for_the_last_call_is_replayed_too(tmp_path):
    assert gain_ms(cli_json("stragglers", made_grid(tmp_path, last_call_late_ms=20))) == pytest.approx(40, rel=0.05)


def test_a_slow_link_is_narrowed_to_its_rank_at_the_default_level(tmp_path):
    shape = {"ranks": 32, "tensor": 4, "pipeline": 2, "gpus_per_node": 4, "steps": 20}
    make_job(tmp_path, **shape, slow_link=5, slow_link_factor=4)
    verdict = cli_json("stragglers", tmp_path)
    (cause,) = verdict["causes"]
    assert (cause["kind"], cause["ranks"], cause["nodes"]) == ("slow_communication", [5], ["node-001"])
    assert {(route["op"], route.get("src_rank"), route.get("dst_rank")) for route in verdict["slow_routes"]} == {
        ("ReduceScatter", None, None),
        ("Send", 5, 21),
    }
    assert verdict["stragglers"] == []


def test_communication_with_nothing_to_compare_is_not_called_fine(tmp_path):
    make_job(tmp_path, gpus_per_node=4, slow_link=3, slow_link_factor=4, steps=20)
    assert "Whether communication is slow cannot be told" in words("stragglers", tmp_path)


def test_it_says_when_the_steps_became_slower_and_the_stretches_can_be_compared(tmp_path):
    make_job(tmp_path, ranks=4, compute_us=5000, steps=40, straggler=2, delay_from_step=25)
    verdict = cli_json("stragglers", tmp_path)
    slowdown = verdict["slowdown"]
    assert (slowdown["step"], slowdown["after_s"] - slowdown["before_s"]) == (25, pytest.approx(0.01, rel=0.05))
    assert cli_json("stragglers", tmp_path, "--to", slowdown["began_s"])["causes"] == []
    assert kinds(cli_json("stragglers", tmp_path, "--from", slowdown["began_s"])) == ["slow_rank"]

    command = verdict["messages"][1].split("`")[1].replace("DIR", str(tmp_path)).split()[1:]
    comparison = cli_json(*command)
    assert [cause["kind"] for cause in comparison["causes"]] == ["waiting"]
    assert "Rank 2 " in comparison["causes"][0]["message"]


def test_without_gpu_times_the_hosts_calls_show_a_late_rank_with_less_certainty(tmp_path):
    make_job(tmp_path, steps=20, straggler=1, level="calls")
    (straggler,) = cli_json("stragglers", tmp_path)["stragglers"]
    assert (straggler["rank"], straggler["by_calls"]) == (1, True)
    assert straggler["cost_s"] == pytest.approx(0.2, rel=0.15)
    assert "less certain" in straggler["message"]


@pytest.mark.parametrize(
    "options",
    [
        {"level": "calls", "straggler": 1, "delay_on": "gpu", "steps": 20},
        {"level": "calls", "clock_skew_ms": 40, "gpus_per_node": 2, "steps": 20},
        {"missing_file": 1, "straggler": 1, "steps": 20},
        {"steps": 2},
    ],
)
def test_no_straggler_is_said_only_if_one_could_have_been_seen(tmp_path, options):
    make_job(tmp_path, **options)
    assert cli_json("stragglers", tmp_path)["stragglers"] == []
    assert "No straggler" not in words("stragglers", tmp_path)


@pytest.mark.nccl(min="2.28")
def test_a_rank_with_popular_experts_is_late_by_load(run_job):
    job = run_job(scenarios.popular_experts, ranks=4, args={"busy": 2})
    (straggler,) = job.json("stragglers")["stragglers"]
    assert (straggler["rank"], straggler["load"], straggler["received_ratio"]) == (2, True, 1.8)
    assert "temperature" not in straggler["message"]
    assert job.json("doctor")["findings"] == []


@pytest.mark.nccl(min="2.28", once=True)
def test_a_slow_gpu_that_receives_as_much_as_the_others_is_not_excused(run_job, nccl):
    job = run_job(scenarios.popular_experts, ranks=4, args={"busy": 2, "tokens": 1}, env=true_ends(nccl))
    (straggler,) = job.json("stragglers")["stragglers"]
    assert (straggler["rank"], straggler.keys() & {"load", "received_ratio"}) == (2, set())
