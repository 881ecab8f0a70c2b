"""Ranks, communicators, jobs and clocks, as the command works them out from the files."""

import random

import pytest
from harness import cli_json, run_cli
from made_traces import MS, US, S, Trace, comm_id, save, world


def members(summary):
    return {comm["comm"]: comm["ranks"] for comm in summary["comms"]}


@pytest.mark.parametrize(
    ("header", "source"),
    [
        (lambda rank: {"rank": rank, "world_size": 4}, "launcher"),
        (lambda rank: {}, "communicator"),
        (lambda rank: {"rank": rank // 2, "world_size": 2}, "communicator"),
        (lambda rank: {"rank": 0, "world_size": 1}, "communicator"),
    ],
    ids=["launcher", "no variables", "two GPUs a process", "inherited variables"],
)
def test_members_are_global_ranks_in_communicator_order(tmp_path, header, source):
    traces = [Trace(**header(rank)).comm(9, rank, 4).comm(2, 3 - rank, 4) for rank in range(4)]
    traces[3].comm(3, 0, 2).op(3, "Send", 8, 0, US, peer=1)
    traces[1].comm(3, 1, 2).op(3, "Recv", 8, 0, US, peer=0)
    summary = cli_json("summary", save(tmp_path, traces))
    assert summary["rank_source"] == source
    assert members(summary) == {comm_id(9): [0, 1, 2, 3], comm_id(2): [3, 2, 1, 0], comm_id(3): [3, 1]}
    assert [comm["label"] for comm in summary["comms"]] == ["world", "ranks[3,2,1,0]", "ranks[3,1]"]
    assert [(op["rank"], op["src_rank"], op["dst_rank"]) for op in cli_json("ops", tmp_path)] == [(1, 3, 1), (3, 3, 1)]


def test_without_a_spanning_communicator_ranks_go_by_host_and_say_so(tmp_path):
    a, b, c = (Trace(host=host) for host in ("node10", "node2", "node1"))
    save(tmp_path, [a.comm(1, 0, 2), b.comm(1, 1, 2).comm(2, 0, 2), c.comm(2, 1, 2)])
    assert [rank["host"] for rank in cli_json("summary", tmp_path)["ranks"]] == ["node1", "node2", "node10"]
    assert "numbered by host and GPU" in run_cli("summary", tmp_path).stderr


def test_a_member_without_a_trace_is_named_only_where_that_is_certain(tmp_path):
    traces = world(6)
    for rank, trace in enumerate(traces):
        trace.comm(10 + rank // 3, rank % 3, 3)
    one_missing = cli_json("summary", save(tmp_path / "one", traces[:5]))
    assert members(one_missing)[comm_id(11)] == [3, 4, 5]
    two_missing = cli_json("summary", save(tmp_path / "two", [traces[rank] for rank in (0, 1, 3, 4)]))
    assert members(two_missing) == {comm_id(1): [*range(6)], comm_id(10): [0, 1, -1], comm_id(11): [3, 4, -1]}
    assert "There is no trace of ranks 2,5." in two_missing["notes"]


def test_sizes_are_worked_out_for_old_nccl_but_bytes_are_not_guessed(tmp_path):
    traces = [Trace(rank=rank, world_size=3).comm(1, rank, None) for rank in range(3)]
    for trace in traces:
        trace.op(1, "AllGather", 100, 0, US, dtype="int8")
    assert {(op["comm_size"], op["bytes"]) for op in cli_json("ops", save(tmp_path / "all", traces))} == {(3, 300)}
    assert all("bytes" not in op for op in cli_json("ops", save(tmp_path / "some", traces[:2])))


def small_job(count, began=0, ranks=(0, 1), size=2, **header):
    traces = [Trace(began, rank=rank, world_size=size, **header).comm(1, rank, size, began) for rank in ranks]
    return [trace.op(1, "AllReduce", count, began + MS, US).beat(began + S) for trace in traces]


def counts(folder, *arguments):
    return [(op["rank"], op["count"]) for op in cli_json("ops", folder, *arguments)]


def test_a_restart_with_the_same_id_and_name_is_another_job(tmp_path):
    first = small_job(1, ranks=[0], job="train")
    save(tmp_path, first + small_job(2, 10 * S, job="train"))
    assert counts(tmp_path) == counts(tmp_path, "--job", "train") == [(0, 2), (1, 2)]
    assert counts(tmp_path, "--job", f"train-{first[0].src}") == [(0, 1)]
    assert "holds 2 jobs; showing the newest" in run_cli("summary", tmp_path).stderr
    assert first[0].src in run_cli("summary", tmp_path, "--job", "other", status=2).stderr


def test_replicas_with_the_same_id_at_the_same_time_are_kept_apart(tmp_path):
    save(tmp_path, small_job(1, rendezvous="a:1", job="serve") + small_job(2, US, rendezvous="b:1", job="serve"))
    assert counts(tmp_path) == [(0, 2), (1, 2)]


@pytest.mark.parametrize(("second_began", "ranks"), [(MS, [0, 1]), (10 * S, [1])])
def test_a_name_joins_unconnected_ranks_only_where_they_overlap_in_time(tmp_path, second_began, ranks):
    traces = [
        Trace(began, rank=rank, world_size=2, job="x").comm(5 + rank, 0, 1, began).beat(began + S)
        for rank, began in enumerate((0, second_began))
    ]
    assert [rank["rank"] for rank in cli_json("summary", save(tmp_path, traces))["ranks"]] == ranks


def test_an_id_that_one_job_uses_twice_gives_two_communicators(tmp_path):
    traces = world(2)
    for rank, trace in enumerate(traces):
        trace.op(1, "AllReduce", 1, 0, US).comm(1, 1 - rank, 2, S, comm_n=1).op(1, "AllReduce", 2, 2 * S, US)
    summary = cli_json("summary", save(tmp_path, traces))
    assert [(comm.get("comm_n"), comm["ranks"]) for comm in summary["comms"]] == [(None, [0, 1]), (1, [1, 0])]
    assert [(row.get("comm_n"), row["bytes"], row["calls"]) for row in summary["rows"]] == [(None, 4, 1), (1, 8, 1)]


def test_equal_and_hostile_names_get_distinct_labels_that_stay_text(tmp_path):
    name = '=a,"b"\x1b[2J</script>'
    traces = world(4)
    for rank, trace in enumerate(traces):
        trace.comm(2 + rank // 2, rank % 2, 2, name=name).op(2 + rank // 2, "AllReduce", 1, 0, US)
    comms = cli_json("summary", save(tmp_path, traces))["comms"][1:]
    assert [(comm["name"], comm["label"]) for comm in comms] == [(name, f"{name}[0-1]"), (name, f"{name}[2-3]")]
    for arguments in (["summary"], ["ops"], ["ops", "--csv"]):
        output = run_cli(*arguments, tmp_path).stdout
        assert "\x1b" not in output
        assert "\\x1b[2J" in output
    assert ',"\'=a,""b""' in output


def test_hosts_are_aligned_through_others_within_the_stated_error_despite_drift(tmp_path):
    clocks = [lambda ns: ns, lambda ns: ns * (1 + 30e-6) + 3600 * S, lambda ns: ns * (1 - 20e-6) - 7 * S]
    traces = [Trace(clock=clock, host=f"n{rank}", rank=rank, world_size=3) for rank, clock in enumerate(clocks)]
    traces[0].comm(1, 0, 2)
    traces[1].comm(1, 1, 2).comm(2, 0, 2)
    traces[2].comm(2, 1, 2)
    chance, true_starts = random.Random(1), {0: [], 1: [], 2: []}
    for step in range(600):
        for comm in (1, 2):
            for rank in (comm - 1, comm):
                wait = chance.randrange(5 * MS) * ((rank + step) % 2)
                true_starts[rank].append(start := step * S + comm * 100 * MS - wait)
                traces[rank].op(comm, "AllReduce", 1, start, wait + 20 * US + chance.randrange(3 * US))
    errors = [clock["error_ns"] for clock in cli_json("summary", save(tmp_path, traces))["clocks"]]
    assert max(errors) < 100 * US
    for op in cli_json("ops", tmp_path):
        true_start = traces[0].clock(true_starts[op["rank"]][op["order"]])
        assert abs(op["start_ns"] + op["clock_offset_ns"] - true_start) <= errors[op["rank"]]


def test_operations_come_once_in_call_order_however_late_their_lines_are(tmp_path):
    (trace,) = world(1)
    trace.op(1, "Recv", 7, 0, None, kind="pending", peer=0, state="started")
    trace.op(1, "Send", 8, 0, None, kind="pending", peer=0, state="enqueued")
    for step in range(6000):
        trace.op(1, "AllReduce", 1, step * MS, US)
    lines = trace.lines[4:]
    random.Random(2).shuffle(early := lines[:50])
    finished = {**trace.lines[2], "type": "op", "dur_ns": 6 * S, "state": "done"}
    trace.lines = [*trace.lines[:4], *early, *lines[50:], {**trace.lines[3], "state": "started"}, finished]
    ops = cli_json("ops", save(tmp_path, [trace]))
    assert [op["order"] for op in ops] == [*range(6002)]
    assert [(op["state"], op.get("dur_ns")) for op in ops[:2]] == [("done", 6 * S), ("started", None)]


@pytest.mark.parametrize(
    ("durations", "closed", "states"),
    [
        ((600 * S, 600 * S), 601 * S, ["aborted", "aborted"]),
        ((600 * S, None), 601 * S, ["aborted"]),
        ((600 * S, MS), 601 * S, ["done", "done"]),
        ((600 * S, 600 * S), 700 * S, ["done", "done"]),
        ((5 * S, 5 * S), 601 * S, ["done", "done"]),
    ],
    ids=["all stuck", "peer never came", "last barrier waited for a slow rank", "closed much later", "not long"],
)
def test_a_long_operation_that_ends_just_before_its_communicator_was_aborted(tmp_path, durations, closed, states):
    traces = world(2)
    for trace, duration in zip(traces, durations):
        if duration:
            trace.op(1, "AllReduce", 1, 600 * S - duration, duration)
        trace.close(1, closed)
    assert [op["state"] for op in cli_json("ops", save(tmp_path, traces))] == states


def test_a_dead_peers_earlier_message_does_not_excuse_an_aborted_recv(tmp_path):
    waiter, dead = world(2)
    waiter.op(1, "Send", 1, 0, US, peer=1).op(1, "Recv", 1, S, 30 * S, peer=1).close(1, 32 * S)
    dead.op(1, "Recv", 1, 0, US, peer=0)
    assert [op["state"] for op in cli_json("ops", save(tmp_path, [waiter, dead]))] == ["done", "aborted", "done"]
