"""`stragglers` names the rank or link that holds a job up, and no other."""

import pytest
import scenarios_stragglers as scenarios
from harness import cli_json, read_lines, run_cli
from simulated import make_job

STEPS, DELAY_S = 24, 0.04
LATE = {"steps": STEPS, "delay_s": DELAY_S}
on_real_nccl = pytest.mark.nccl(min="2.27", once=True)


def named(verdict):
    return [straggler["rank"] for straggler in verdict["stragglers"]]


@on_real_nccl
def test_a_slow_rank_is_named_although_its_victims_come_last_elsewhere(run_job):
    job = run_job(scenarios.grid, ranks=8, nodes=2, clock_offsets=[0, 3], args={**LATE, "late": [5]})
    verdict = job.json("stragglers")
    assert (verdict["pattern"], named(verdict), verdict["slow_links"]) == ("constant", [5], [])
    (straggler,) = verdict["stragglers"]
    assert straggler["cost_s"] == pytest.approx(STEPS * DELAY_S, rel=0.2)
    assert (straggler["host"], straggler["device"], straggler["cause"]) == ("node1", 1, "host")
    # Rank 4 waits for rank 5, and so keeps ranks 0, 2 and 6 waiting.
    assert verdict["ranks"][4]["came_last"] >= STEPS * 0.8
    assert verdict["ranks"][0]["wait_s"] >= STEPS * DELAY_S * 0.7
    assert "Rank 5 (node1, GPU 1) held the job up" in run_cli("stragglers", job.traces).stdout


@on_real_nccl
def test_a_busy_gpu_is_told_from_a_late_host(run_job):
    verdict = run_job(scenarios.grid, ranks=4, args={**LATE, "late": [1], "on_gpu": True}).json("stragglers")
    (straggler,) = verdict["stragglers"]
    assert (straggler["rank"], straggler["cause"]) == (1, "gpu")
    assert straggler["cost_s"] == pytest.approx(STEPS * DELAY_S, rel=0.2)
    assert straggler["mean_delay_s"] == pytest.approx(DELAY_S, rel=0.2)


@on_real_nccl
def test_moving_pauses_name_no_rank(run_job):
    verdict = run_job(scenarios.grid, ranks=4, args={**LATE, "late": [0, 3, 1, 2]}).json("stragglers")
    assert (verdict["pattern"], named(verdict), verdict["pauses"]["ranks"]) == ("rotating", [], [0, 1, 2, 3])
    # Busy cores make the pauses unequal. They then count as varying work, and the ideal step keeps one rank's share.
    kept_s = verdict["ideal_step_s"] - scenarios.GRID_WORK_S if "ideal_step_s" in verdict else 0
    assert kept_s < DELAY_S / 2
    assert verdict["pauses"]["cost_s"] + STEPS * kept_s == pytest.approx(STEPS * DELAY_S, rel=0.2)


@on_real_nccl
def test_an_even_job_with_skewed_clocks_has_no_straggler(run_job):
    verdict = run_job(scenarios.grid, ranks=4, nodes=2, clock_offsets=[0, -2], args=LATE).json("stragglers")
    assert (verdict["pattern"], named(verdict), verdict["compared_ranks"]) == ("none", [], 4)


@on_real_nccl
def test_a_pipelines_bubbles_are_no_straggler_and_a_slow_stage_is(run_job):
    even = run_job(scenarios.pipeline, ranks=4, args=LATE).json("stragglers")
    assert (even["pattern"], even["compared_ranks"]) == ("none", 4)
    slow = run_job(scenarios.pipeline, ranks=4, args={**LATE, "late": 2}).json("stragglers")
    assert named(slow) == [2]
    assert slow["stragglers"][0]["cost_s"] == pytest.approx(STEPS * DELAY_S, rel=0.2)


@on_real_nccl
def test_a_slow_link_is_named_and_no_rank_is_called_late(run_job):
    args = {"slow": 4, "wire_s": 0.002, "calls": 12}
    job = run_job(scenarios.slow_sender, ranks=8, nodes=4, env={"NCCL_PROFILER_LEVEL": "network"}, args=args)
    verdict = job.json("stragglers")
    assert (verdict["pattern"], named(verdict)) == ("none", [])
    (link,) = verdict["slow_links"]
    assert (link["src_rank"], link["dst_rank"], link["src_host"], link["channels"]) == (4, 7, "node2", [0, 1])
    assert link["rate_gbs"] / link["median_gbs"] == pytest.approx(0.5, abs=0.15)


SHAPE = {"ranks": 64, "tensor": 4, "pipeline": 4, "expert": 2, "layers": 1, "steps": 20}
GRID = {**SHAPE, "clock_skew_ms": 500}


@pytest.mark.parametrize("cause", ["host", "gpu"])
def test_says_when_a_rank_began_to_be_late(tmp_path, cause):
    planted = make_job(tmp_path, **SHAPE, straggler=37, delay_ms=40, delay_from_step=12, delay_on=cause)
    (straggler,) = cli_json("stragglers", tmp_path)["stragglers"]
    assert (straggler["rank"], straggler["cause"], straggler["delays"], straggler["ongoing"]) == (37, cause, 8, True)
    assert straggler["cost_s"] == pytest.approx(planted["straggler"]["total_delay_s"], rel=0.05)
    (lines,) = (read_lines(path) for path in tmp_path.glob("rank-37-*"))
    starts = [line["start_ns"] for line in lines if line["type"] == "op" and line["op"] == "Broadcast"]
    assert straggler["began_ns"] == pytest.approx(starts[12], abs=5e6)


@pytest.mark.parametrize(
    ("options", "pattern", "ranks"),
    [
        ({"noise": 0.5, "compute_us": 5000}, "none", []),
        ({"straggler": "rotating", "delay_ms": 10}, "rotating", []),
        ({"straggler": 9, "lost": 8, "lost_ops": 200}, "constant", [9]),
        ({"straggler": 9, "stale": "self_send"}, "constant", [9]),
        ({"straggler": 9, "stale": "graph_replay"}, "constant", [9]),
        ({"straggler": 9, "fault": "dead_rank", "fault_rank": 3}, "constant", [9]),
        ({"straggler": 9, "missing_file": 9}, "none", []),
        ({"level": "network"}, "none", []),
    ],
)
def test_blames_no_wrong_rank_whatever_the_traces_lack(tmp_path, options, pattern, ranks):
    make_job(tmp_path, **GRID, **options)
    verdict = cli_json("stragglers", tmp_path)
    assert (verdict["pattern"], named(verdict), verdict["slow_links"]) == (pattern, ranks, [])


def test_the_answer_does_not_depend_on_which_file_is_read_first(tmp_path):
    make_job(tmp_path, ranks=32, pipeline=4, steps=150, call_sites=1, straggler=5, lost=3)
    expected = cli_json("stragglers", tmp_path)
    files = {int(path.name.split("-")[1]): path for path in tmp_path.iterdir()}
    for first in (8, 16, 24):
        files = {
            rank: path.rename(tmp_path / f"{(rank - first) % 32:02}-{first}.jsonl") for rank, path in files.items()
        }
        assert cli_json("stragglers", tmp_path) == expected


def test_without_gpu_times_it_says_that_it_cannot_tell(tmp_path):
    make_job(tmp_path, straggler=1, delay_on="gpu", level="calls")
    verdict = cli_json("stragglers", tmp_path)
    assert (verdict["pattern"], verdict["compared_ranks"]) == ("none", 0)
    assert all("wait_s" not in rank for rank in verdict["ranks"])
    text = run_cli("stragglers", tmp_path).stdout
    assert "cannot be told" in text
    assert "NCCL_PROFILER_LEVEL=kernel" in text


def test_a_large_jobs_table_leads_with_the_straggler(tmp_path):
    make_job(tmp_path, **GRID, straggler=50)
    for flags, rows in (([], 16), (["--all"], 64)):
        lines = [line.split() for line in run_cli("stragglers", tmp_path, *flags).stdout.splitlines()]
        table = [words for words in lines if len(words) > 1 and words[0].isdigit() and words[1].startswith("node-")]
        assert len(table) == rows
        assert [words[0] for words in table if words[-1] == "straggler"] == ["50"]
        assert table[0][0] == ("0" if flags else "50")
