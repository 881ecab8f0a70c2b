"""The plugin under callback sequences that the real NCCL makes only on hardware, or only by accident."""

import subprocess

import abi_driver as abi
import pytest
import scenarios_abi as scenarios
from harness import BUILD, PLUGIN, sanitizer_runtimes
from plugin_harness import PYTHON, Traces, run_scenario

NETWORK = {"NCCL_PROFILER_LEVEL": "network"}
STAMPS = {"NCCL_PROFILER_TIMER": "nccl"}


def column(lines, *keys):
    return [line.get(keys[0]) if len(keys) == 1 else tuple(map(line.get, keys)) for line in lines]


@pytest.mark.parametrize("version", range(1, 8))
def test_every_abi_version_gives_the_same_operations(tmp_path, version):
    traces = run_scenario(scenarios.mixed, tmp_path, abi=version, env=STAMPS)
    assert column(traces.ops, "order", "op", "seq", "count", "dtype", "bytes", "peer", "root", "kernel") == [
        (0, "AllReduce", 0, 1000, "bfloat16", 2000, None, None, 0),
        (1, "Reduce", 0, 3, "float32", 12, None, 2, 1),
        (2, "Send", 0, 10, "float32", 40, 2, None, 2),
        (3, "Recv", 0, 20, "float32", 80, 0, None, 2),
        (4, "AllReduce", 1, 1, "uint8", 1, None, None, 3),
    ]
    size, times = (4, (7000, None)) if version >= 4 else (None, (None, "old_nccl"))
    collectives, grouped = traces.ops[:2] + traces.ops[4:], traces.ops[2:4]
    assert set(column(traces.ops, "comm", "comm_rank", "comm_size")) == {("0xfedcba9876543210", 1, size)}
    assert set(column(collectives, "dur_ns", "untimed")) == {times}
    assert set(column(grouped, "dur_ns", "min_dur_ns")) == {(None, times[0])}
    assert set(column(collectives, "state")) == {None if version >= 3 else "unknown"}
    assert column(traces.ops[:1], "algo", "proto", "tag") == [("RING", "SIMPLE", 77 if version == 7 else None)]
    assert column(traces.lines("header"), "abi") == [version]
    assert traces.value < 1 << {1: 6, 2: 6, 3: 8, 4: 8, 5: 12}.get(version, 15), "a bit that the version lacks"
    assert traces.lines()[-1]["calls"] == 5
    assert [line["code"] for line in traces.lines("note")] == (
        [] if version >= 5 else ["risky_stamps"] if version >= 3 else ["no_gpu_times"]
    )


@pytest.mark.parametrize("timer", ["auto", "nccl", "cuda"])
def test_under_rccl_only_calls_are_recorded(tmp_path, timer):
    env = {"NCCL_PROFILER_TIMER": timer, "NCCL_PROFILER_LEVEL": "network"}
    traces = run_scenario(scenarios.under_another_library, tmp_path, env=env, library=str(BUILD / "librccl.so"))
    assert traces.value & (abi.KERNEL_CH | abi.PROXY_OP | abi.PROXY_STEP) == 0
    assert column(traces.ops, "untimed") == ["rccl"] * 3
    assert column(traces.lines("header"), "level", "timer") == [("calls", "none")]
    assert ["RCCL" in warning for warning in traces.warnings] == [True]


def test_under_nvls_only_an_all_gather_has_a_true_end(tmp_path):
    ops = run_scenario(scenarios.nvls, tmp_path).ops
    bound, true = (None, 5000, "early_end"), (5000, None, None)
    assert column(ops, "dur_ns", "min_dur_ns", "untimed") == [bound, bound, true, bound]
    assert all("start_ns" in op for op in ops)


def test_callbacks_recorded_on_gpus_give_the_times_that_cupti_measured(tmp_path, optional_data):
    folder = optional_data("gpu-callbacks")
    traces = Traces(tmp_path, None)
    command = [PYTHON, folder / "play.py", PLUGIN, folder / "four-gpus-two-allreduces.jsonl.gz"]
    preload = {"LD_PRELOAD": ":".join([*sanitizer_runtimes(), "libstdc++.so.6"]), "ASAN_OPTIONS": "detect_leaks=0"}
    subprocess.run(command, env={**traces.env, **preload}, check=True)
    assert column(traces.ops, "untimed") == [None] * 8
    for op in traces.ops:
        assert op["dur_ns"] / 1000 == pytest.approx((1213.5, 5723.5, 10305.5, 15139.75)[op["comm_rank"]], abs=5)


def test_sizes_are_exact_for_known_types_and_absent_for_others(tmp_path):
    widths = {"ncclInt8": 1, "Unknown": 1, "ncclUint8": 1, "ncclInt32": 4, "ncclUint32": 4, "ncclInt64": 8}
    widths |= {"ncclUint64": 8, "ncclFloat16": 2, "ncclBfloat16": 2, "ncclFloat32": 4, "ncclFloat64": 8}
    widths |= {"ncclFloat8e4m3": 1, "ncclFloat8e5m2": 1}
    ops = run_scenario(scenarios.dtypes, tmp_path, names=[*widths, "ncclFloat4"]).ops
    assert column(ops, "bytes") == [*(1024 * width for width in widths.values()), None]
    assert column(ops[-3:], "dtype", "count") == [("float8_e4m3", 1024), ("float8_e5m2", 1024), ("ncclFloat4", 1024)]


def test_strings_stay_text(tmp_path):
    traces = run_scenario(scenarios.odd_strings, tmp_path)
    assert traces.lines("comm")[0]["name"].startswith('a "b"\n\\ </script> \ufffdxxx')
    assert column(traces.ops[:2], "op", "seq", "algo", "proto", "count", "dtype") == [
        ('New"Op\x1b\ufffd', seq, "A" * 63, None, None, None) for seq in range(2)
    ]
    assert all(op.get("algo") in (f"algo{number}", None) for number, op in enumerate(traces.ops[2:]))
    assert column(traces.ops[2:], "seq") == list(range(300))


@pytest.mark.parametrize("version", [1, 3, 4, 7])
def test_null_stale_repeated_and_foreign_handles_change_nothing(tmp_path, version):
    traces = run_scenario(scenarios.odd_events, tmp_path, abi=version, env=NETWORK)
    assert column(traces.ops, "seq", "dur_ns") == [(seq, 5000 if version >= 4 else None) for seq in range(2)]
    assert len(traces.lines("comm_end")) == (version >= 4)


def test_operations_of_a_symmetric_kernel_share_its_times(tmp_path):
    ops = run_scenario(scenarios.symmetric, tmp_path, abi=7).ops
    assert column(ops, "seq", "kernel", "dur_ns", "untimed", "graph") == [
        (0, 0, 9000, None, None),
        (1, 0, 9000, None, None),
        (2, 1, None, "no_kernel_events", 0),
    ]
    assert set(column(ops, "variant", "algo", "proto")) == {("AllReduce_AGxLL_R", "AGxLL_R", None)}


def test_calls_that_are_never_launched_are_listed_and_numbered(tmp_path):
    ops = run_scenario(scenarios.calls_without_launch, tmp_path, abi=6).ops
    assert column(ops, "op", "seq", "peer", "untimed") == [
        ("AllReduce", 0, None, None),
        ("AllReduce", 1, None, "no_kernel_events"),
        ("AllReduce", 2, None, None),
        ("AlltoAll", 0, None, "no_kernel_events"),
        ("Send", 0, 0, "self_send"),
        ("Recv", 0, 0, "self_send"),
        ("Send", 0, 1, "early_end"),
        ("Recv", 0, 1, "early_end"),
    ]
    assert column(ops[3:4], "bytes", "algo") == [(800, "COPY_ENGINE")]


@pytest.mark.parametrize("how", ["non_blocking", "nested", "host_function"])
def test_a_launch_may_come_long_after_its_group_has_returned(tmp_path, how):
    ops = run_scenario(scenarios.late_launch, tmp_path, how=how).ops
    assert column(ops[1:], "seq", "peer", "kernel", "dur_ns") == [(1, None, 1, 5000), (0, 1, 1, 5000)]


def test_a_call_whose_group_never_returns_is_pending(tmp_path):
    pending = run_scenario(scenarios.stuck_connecting, tmp_path).lines("pending")
    assert column(pending, "op", "count", "connecting", "seq", "peer") == [("Send", 5, True, None, None)]


@pytest.mark.parametrize("eager_call_first", [False, True])
def test_numbers_do_not_depend_on_the_race_between_a_replay_and_a_call(tmp_path, eager_call_first):
    traces = run_scenario(scenarios.replays, tmp_path, abi=7, eager_call_first=eager_call_first)
    assert sorted(column(traces.ops, "count", "seq", "graph", "dur_ns")) == [(1, 0, 0, 5000), (2, 1, None, 5000)]
    assert column(traces.lines("capture"), "graph", "count") == [(0, 1)]
    assert column(traces.lines("note"), "code") == ["graph_capture"]


def test_at_level_calls_no_rank_counts_captures_or_replays(tmp_path):
    traces = run_scenario(scenarios.replays_without_kernel_events, tmp_path, env={"NCCL_PROFILER_LEVEL": "calls"})
    assert column(traces.ops, "count", "seq", "untimed") == [(1024, 0, "level_calls")]
    assert "cannot be seen" in traces.warnings[0]


@pytest.mark.parametrize("recorded", [True, False])
def test_a_default_broadcast_turns_kernel_events_off_for_good(tmp_path, recorded):
    traces = run_scenario(scenarios.broadcast, tmp_path, abi=7, env={"NCCL_PROFILER_RANKS": 0 if recorded else 1})
    assert [mask & abi.KERNEL_CH for mask in traces.value] == [0, 0]
    assert column(traces.ops, "untimed") == [None, "no_kernel_events", "after_broadcast"] * recorded
    assert ["NCCL_ALLGATHERV_ENABLE=0" in warning for warning in traces.warnings] == [True] * recorded


@pytest.mark.parametrize(
    ("groups", "depth", "captured", "stays_on"),
    [
        ([[0], [1]], 1, False, True),
        ([[1, 1]], 2, False, True),
        ([[0, 1]], 2, False, False),
        ([[0], [1]], 3, False, False),
        ([[0]], 1, True, False),
    ],
)
def test_on_abi_6_only_some_broadcasts_turn_kernel_events_off(tmp_path, groups, depth, captured, stays_on):
    traces = run_scenario(
        scenarios.broadcasts_in_groups, tmp_path, abi=6, groups=groups, depth=depth, captured=captured
    )
    assert bool(traces.value & abi.KERNEL_CH) == stays_on


@pytest.mark.parametrize(("earlier", "stays_on"), [(0, True), (1, False), ("capture", False)])
def test_on_abi_6_a_broadcast_after_a_send_to_self_or_a_capture_turns_them_off(tmp_path, earlier, stays_on):
    traces = run_scenario(scenarios.broadcast_after, tmp_path, abi=6, env={"NCCL_PROFILER_RANKS": 0}, earlier=earlier)
    assert bool(traces.value & abi.KERNEL_CH) == stays_on


@pytest.mark.parametrize(("version", "level"), [(1, "kernel"), (3, "kernel"), (5, "calls")])
def test_operations_without_times_reach_the_disk_while_the_job_runs(tmp_path, version, level):
    traces = run_scenario(scenarios.lines_while_running, tmp_path, abi=version, env={"NCCL_PROFILER_LEVEL": level})
    assert column(traces.ops, "untimed") == ["level_calls" if level == "calls" else "old_nccl"] * 2


@pytest.mark.parametrize(("channels", "more"), [(4, 3), (1, 0)])
def test_a_lost_start_costs_one_operation_its_times(tmp_path, channels, more):
    ops = run_scenario(scenarios.lost_start, tmp_path, channels=channels, more=more).ops
    assert column(ops, "dur_ns", "untimed") == [(5000, None), (None, "missing_stamps"), *[(5000, None)] * more]


def test_an_operation_that_later_ones_have_passed_is_no_hang(tmp_path):
    ops = run_scenario(scenarios.lost_end, tmp_path).ops
    assert column(ops, "dur_ns", "untimed", "state") == [(None, "missing_stamps", None), *[(5000, None, None)] * 2]


@pytest.mark.parametrize("kind", ["zero", "reversed", "future", "huge"])
def test_one_bad_stamp_spoils_one_operation(tmp_path, kind):
    ops = run_scenario(scenarios.bad_stamps, tmp_path, kind=kind).ops
    assert column(ops, "dur_ns", "untimed") == [*[(5000, None)] * 2, (None, "bad_stamps"), *[(5000, None)] * 2]


def test_channels_may_be_further_apart_than_a_short_record_reaches(tmp_path):
    distances = [2**30 - 1, 2**30, 2**30 + 1]
    ops = run_scenario(scenarios.channels_far_apart, tmp_path, distances=distances).ops
    assert column(ops, "dur_ns") == [distance + 10 for distance in distances for _ in range(2)]


def test_stamps_from_before_the_call_are_rejected(tmp_path):
    ops = run_scenario(scenarios.stamps_of_predecessors, tmp_path, abi=6).ops
    assert column(ops[20:], "dur_ns", "untimed", "state") == [(None, "bad_stamps", "unknown")] * 20
    assert "raw_start" in ops[20]


@pytest.mark.parametrize("more", [0, 100])
def test_on_abi_4_a_stamp_that_comes_again_is_a_replay(tmp_path, more):
    ops = run_scenario(scenarios.unseen_replay, tmp_path, abi=4, env=STAMPS, more=more).ops
    assert column(ops, "dur_ns", "untimed") == [(5000, None)] * 3 + [(None, "after_graph_replay")] * (2 + more)


@pytest.mark.parametrize("rate", [0.92, 1.08])
def test_a_clock_that_is_slewed_hard_costs_no_times(tmp_path, rate):
    assert column(run_scenario(scenarios.slewed_clock, tmp_path, rate=rate).ops, "dur_ns") == [5000] * 12


@pytest.mark.parametrize(("ending", "states"), [("abort", ["aborted", "aborted"]), ("exit", ["started", "enqueued"])])
def test_a_hang_is_on_disk_and_on_stderr_as_it_happens(tmp_path, ending, states):
    env = {"NCCL_PROFILER_STALL_SECONDS": 0.1, "RANK": 0, "NCCL_PROFILER_DIR": tmp_path / "it's here"}
    traces = run_scenario(scenarios.one_channel_hangs, tmp_path, env=env, ending=ending)
    assert {line["order"]: line["state"] for line in traces.lines("pending")} == {0: "started", 1: "enqueued"}
    assert column(traces.ops, "state", "untimed") == [(state, "unfinished") for state in states]
    [warning] = traces.warnings
    assert 'AllReduce (seq 0, count 12345) on communicator 0x0000000000c0ffee "data"' in warning
    assert warning.endswith(f"nccl-profiler doctor '{tmp_path}/it'\\''s here'")
    assert column(traces.lines("note"), "code") == ["stall"]


def test_an_operation_that_announces_no_channels_is_timed(tmp_path):
    ops = run_scenario(scenarios.unknown_channel_count, tmp_path).ops
    assert column(ops, "dur_ns", "channels") == [(6000, 3)]


def test_a_repeated_id_is_a_new_communicator(tmp_path):
    traces = run_scenario(scenarios.repeated_id, tmp_path)
    assert column(traces.ops, "comm_n", "seq") == [(None, 0), (1, 0), (2, 0)]
    assert column(traces.lines("comm_end"), "comm_n") == [None, 1, 2]


def test_two_ranks_in_one_process_get_two_files_even_with_no_driver(tmp_path):
    traces = run_scenario(scenarios.two_ranks, tmp_path)
    assert len(traces.files) == 2
    assert sorted(column(traces.ops, "comm_rank", "order")) == [(0, 0), (1, 0), (1, 1)]


def test_transfers_carried_for_another_process_name_their_owner(tmp_path):
    owner = run_scenario(scenarios.owner_of_a_transfer, tmp_path / "owner", env=NETWORK)
    context, parent = owner.value
    carrier = run_scenario(
        scenarios.carrier_of_transfers, tmp_path / "carrier", env=NETWORK, context=context, parent=parent
    )
    owner_context = owner.lines("comm")[0]["context"]
    assert column(carrier.lines("net"), "context", "comm", "order", "peer", "bytes") == [
        (owner_context, None, 4, 6, 1024),
        (owner_context, None, None, 6, 1024),
        (None, "0x0000000000c0ffee", None, 6, 1024),
        ("0x00007f00aaaa0000", None, None, 6, 1024),
    ]


@pytest.mark.parametrize("version", [2, 5])
def test_steps_are_summed_and_those_without_a_stop_are_counted(tmp_path, version):
    send, receive = run_scenario(scenarios.steps, tmp_path, abi=version, env=NETWORK).lines("net")
    keys = "order", "dir", "channel", "bytes", "steps", "open_steps"
    assert column([send, receive], *keys) == [(0, "send", 1, 600, 6, None), (0, "recv", 0, 300, 6, 2)]
    assert send["gpu_wait_ns"] >= 6e6
    assert send["peer_wait_ns"] >= 12e6
    assert send["wire_ns"] >= 18e6


def test_a_stuck_transfer_says_what_it_waits_for(tmp_path):
    lines = run_scenario(scenarios.stuck_transfers, tmp_path, env=NETWORK).lines("net")
    assert sorted(column(lines[:3], "channel", "waiting")) == [(0, "gpu"), (1, "peer"), (2, "wire")]
    assert column(lines[3:4], "channel", "waiting", "bytes") == [(2, None, 64)]
