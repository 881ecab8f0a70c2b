"""Global ranks, members, sources and destinations are right however the job was started and its files were kept."""

import json

import pytest
import scenarios_healthy as healthy
import truth
from harness import cli_json, read_lines, run_cli, trace_files

ONCE = pytest.mark.nccl(once=True)


@pytest.mark.parametrize(
    ("launcher", "gpus_per_process"),
    [("torchrun", 1), ("none", 1)],
)
def test_split_communicators_with_reversed_keys(run_job, launcher, gpus_per_process):
    check_reversed_splits(run_job, launcher, gpus_per_process)


@ONCE
@pytest.mark.parametrize(
    ("launcher", "gpus_per_process"),
    [("slurm", 1), ("mpi", 1), ("torchrun-under-srun", 1), ("mpi", 3), ("none", 3)],
)
def test_other_ways_to_launch(run_job, launcher, gpus_per_process):
    check_reversed_splits(run_job, launcher, gpus_per_process)


def check_reversed_splits(run_job, launcher, gpus_per_process):
    job = run_job(healthy.reversed_splits, ranks=6, nodes=2, launcher=launcher, gpus_per_process=gpus_per_process)
    ops = truth.check(job)
    summary = job.json("summary")
    assert sorted(comm["ranks"] for comm in summary["comms"]) == [[0, 1, 2, 3, 4, 5], [4, 2, 0], [5, 3, 1]]
    assert sorted(comm["size"] for comm in summary["comms"]) == [3, 3, 6]
    told = launcher != "none" and gpus_per_process == 1
    assert summary["rank_source"] == ("launcher" if told else "communicator")
    for kind, own_end in (("Send", "src_rank"), ("Recv", "dst_rank")):
        own = [op for op in ops if op["op"] == kind]
        assert sorted((op["src_rank"], op["dst_rank"]) for op in own) == [(2, 0), (3, 1), (4, 2), (5, 3)]
        assert all(op[own_end] == op["rank"] for op in own)
    if told:
        assert all((line["rank"], line["world_size"]) == (line["true_rank"], 6) for line in job.lines("header"))


@ONCE
def test_a_launcher_that_calls_every_process_rank_0_is_not_believed(run_job):
    job = run_job(healthy.all_reduces, ranks=4, env={"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0})
    truth.check(job)
    assert job.json("summary")["world_size"] == 4


def test_groups_without_good_names_get_distinct_labels(run_job, nccl):
    odd_name = 'say "hi"\\\n</b>\x1b[31m'
    names = {"quads": [None, None], "pairs": ["twin", "twin", odd_name, None]}
    job = run_job(healthy.named_groups, ranks=8, nodes=2, args=names)
    truth.check(job)
    comms = [comm for comm in job.json("summary")["comms"] if comm["size"] < 8]
    expected = [[0, 1, 2, 3], [0, 4], [1, 5], [2, 6], [3, 7], [4, 5, 6, 7]]
    assert sorted(comm["ranks"] for comm in comms) == expected
    assert len({comm["label"] for comm in comms}) == 6
    assert "4-7" in truth.only(comms, ranks=[4, 5, 6, 7])["label"]
    if nccl.at_least("2.27"):
        assert [truth.only(comms, ranks=[rank, rank + 4])["name"] for rank in range(3)] == names["pairs"][:3]
    assert "\x1b" not in run_cli("summary", job.traces).stdout


def test_a_restart_in_the_same_folder_is_another_job_whatever_the_files_are_called(run_job, tmp_path):
    traces = tmp_path / "traces"
    # A restart keeps the job's name and address; with NCCL_COMM_ID it would keep the communicator's id too.
    same = {"ranks": 4, "nodes": 2, "traces": traces, "env": {"TORCHELASTIC_RUN_ID": "same", "MASTER_PORT": 29500}}
    run_job(healthy.all_reduces, args={"calls": 10}, **same)
    first_job = cli_json("summary", traces)["job"]
    run_job(healthy.all_reduces, args={"calls": 7}, **same)
    files = trace_files(traces)
    assert len(files) == 8
    for number, path in enumerate(reversed(files)):
        lines = read_lines(path)
        lines[0]["pid"] = 1  # as in containers
        for line in lines:
            if "comm" in line:
                line["comm"] = "0x00000000000000aa"
        path.unlink()
        (traces / f"host-3_rank_{number}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for choice, calls in (([], 7), (["--job", first_job], 10)):
        summary = cli_json("summary", traces, *choice)
        assert [comm["ranks"] for comm in summary["comms"]] == [[0, 1, 2, 3]]
        assert [row["calls"] for row in summary["rows"]] == [calls]
    assert "2 jobs" in run_cli("summary", traces).stderr


@ONCE
def test_replicas_that_run_at_once_in_one_folder_stay_apart(start_job, tmp_path):
    traces = tmp_path / "traces"
    jobs = {
        f"replica-{calls}": start_job(
            healthy.all_reduces, args={"calls": calls}, traces=traces, env={"NCCL_PROFILER_JOB": f"replica-{calls}"}
        )
        for calls in (3, 5)
    }
    for job in jobs.values():
        job.wait()
    for name, job in jobs.items():
        listed = cli_json("ops", traces, "--job", name)
        assert sorted(map(truth.identity, listed)) == sorted(map(truth.identity, job.truth()))
