"""Reading the traces of PyTorch's profiler."""

import gzip
import json
import math
import random
from collections import Counter, defaultdict
from decimal import Decimal

import pytest
from harness import cli_json, run_cli
from kineto_files import BASE_NS, NCCL_KERNEL, KinetoFile, record

US, MS = 1000, 1_000_000
PARTS = ("computation_ns", "overlap_ns", "exposed_ns", "other_ns")


def pick(line, *keys):
    return tuple(line.get(key) for key in keys)


def test_carries_the_host_calls_arguments_to_bare_kernels(tmp_path):
    trace = KinetoFile(6, 8)
    ranks = [2, 4, 6]
    calls = [
        ("AllReduce", record("allreduce", 10, ranks, "5", dtype="BFloat16")),
        ("AllGather", record("_allgather_base", 10, ranks, "5", Out_msg_nelems=30)),
        ("ReduceScatter", record("reduceScatterSingleImpl", 30, ranks, "5", Out_msg_nelems=10)),
        ("SendRecv", record("all_to_all", 30, ranks, "5")),
        ("SendRecv", record("all_to_allv", 30, ranks, "5", In_split_size="[5, 5, 20]")),
        ("Broadcast", record("broadcast", 7, ranks, "5", dtype="Long", Rank=1)),
        ("SendRecv", record("send", 3, ranks, "5", Dst_Rank=2)),
        ("SendRecv", record("recv", 3, ranks, "5", Rank=1)),
        ("AllReduce", record("barrier", 0, ranks, "5")),
    ]
    for index, (kernel, args) in enumerate(calls, 1):
        trace.call(kernel, index * MS, index * MS + 20_001, 5 * US + 7, args)
    random.Random(0).shuffle(trace.events)
    ops = cli_json("ops", trace.write(tmp_path / "trace.json.gz"))

    assert [pick(op, "op", "count", "dtype", "bytes") for op in ops] == [
        ("AllReduce", 10, "bfloat16", 20),
        ("AllGather", 10, "float32", 120),
        ("ReduceScatter", 10, "float32", 120),
        ("AlltoAll", 10, "float32", 120),
        ("AlltoAll", None, "float32", 120),
        ("Broadcast", 7, "int64", 56),
        ("Send", 3, "float32", 12),
        ("Recv", 3, "float32", 12),
        ("AllReduce", 1, None, None),
    ]
    assert {pick(op, "rank", "comm_rank", "comm_size", "comm_label") for op in ops} == {(6, 2, 3, "mesh_tp:5")}
    assert ops[5]["root"] == 1
    assert [pick(op, "src_rank", "dst_rank") for op in ops[6:8]] == [(6, 2), (4, 6)]
    assert pick(ops[0], "start_ns", "dur_ns") == (BASE_NS + MS + 20_001, 5007)


@pytest.mark.parametrize(
    ("args", "config"),
    [
        ({"Process_Group_Ranks": str([*range(0, 58, 2), "...", 78]).replace("'", "")}, []),
        ({"Process_Group_Ranks": "[]", "Global_rank_start": 0, "Global_rank_stride": 2}, []),
        ({"Process_Group_Ranks": "[]"}, [{"pg_name": "7", "pg_size": 40, "ranks": list(range(0, 80, 2))}]),
    ],
)
def test_finds_the_members_of_a_large_group(tmp_path, args, config):
    trace = KinetoFile(0, 80, distributedInfo={"pg_config": config})
    trace.call("AllReduce", MS, 2 * MS, MS, record("allreduce", 10, list(range(0, 80, 2)), "7", **args))
    assert cli_json("summary", trace.write(tmp_path / "trace.json"))["comms"][0]["ranks"] == list(range(0, 80, 2))


def test_communication_is_never_computation_under_any_name(tmp_path):
    theirs = [
        "ncclKernel_AllReduce_RING_LL_Sum_float(ncclWorkElem)",
        "ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)",
        "ncclSymkDevKernel_AllGather_LLMC",
        "_Z42ncclKernel_AllReduce_RING_LL_Sum_float12ncclWorkElem",
        "void rccl_main_kernel<1, false>(ncclDevComm*, unsigned long, ncclWork*)",
        "mscclKernel_Sum_float_Simple_false",
    ]
    trace = KinetoFile(0, 4)
    for index, name in enumerate([*theirs, "void at::native::copy_kernel<ncclFloat>(ncclComm*)"]):
        trace.kernel(name, index * MS, MS)
    trace.host("gpu_user_annotation", "nccl:all_reduce", 0, 9 * MS)
    trace.write(tmp_path / "trace.json")

    ops = cli_json("ops", tmp_path)
    assert [op["op"] for op in ops] == ["AllReduce", "Unknown", "AllGather", "AllReduce", "Unknown", "Unknown"]
    assert not any(key in op for op in ops for key in ("comm_size", "comm_rank", "seq", "bytes"))
    assert pick(cli_json("summary", tmp_path)["overlap"][0], *PARTS) == (MS, 0, 6 * MS, 0)


def test_reads_the_oldest_spelling_though_it_is_not_json(tmp_path):
    (tmp_path / "old.json").write_text("""{"traceEvents": [
      {"ph": "X", "cat": "Operator", "name": "nccl:send 1->0", "pid": 9, "tid": "9", "ts": 1623142623636318, "dur": 50,
       "args": {"Input dims": [[4, 8]], "Input type": ["c10::Half"], "Call stack": "a\tb \\"}\\\\", "External id": 3}},
      {"ph": "X", "cat": "Runtime", "name": "cudaLaunchKernel", "pid": 9, "tid": "9", "ts": 1623142623636330, "dur": 5,
       "args": {"correlation": 3, "external id": 3}},
      {"ph": "X", "cat": "Kernel", "name": "ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t", "pid": 0, "tid": "stream 7",
       "ts": 1623142623636400, "dur": 1.5e2, "args": {"occupancy": N/A, "stream": 7, "correlation": 3}},
    ], "distributedInfo": {"rank": 1, "world_size": 4}}""")
    (op,) = cli_json("ops", tmp_path)
    assert pick(op, "rank", "op", "count", "bytes") == (1, "Send", 32, 64)
    assert pick(op, "start_ns", "dur_ns") == (1623142623636400000, 150 * US)


def test_splits_each_step_as_the_distributed_view_did(tmp_path):
    for rank in range(2):
        trace = KinetoFile(rank)
        for step in (1, 2, 3):
            at = step * MS
            trace.step(step, at, MS)
            trace.kernel("gemm", at + 100 * US, 300 * US, {"correlation": trace.launch(at + 10 * US)}, stream=7)
            start = at + (500 if rank else 300) * US
            trace.call("AllReduce", at + 50 * US, start, at + 600 * US - start, record("allreduce", 1024, [0, 1]))
        trace.write(tmp_path / f"{rank}.json")

    summary = cli_json("summary", tmp_path)
    for rank, expected in zip(summary["overlap"], [(200, 100, 200, 500), (300, 0, 100, 600)]):
        assert [pick(step, "step", *PARTS) for step in rank["steps"]] == [
            (number, *(part * US for part in expected)) for number in (1, 2, 3)
        ]
    assert pick(summary["rows"][0], "calls", "bytes", "algbw_gbs") == (3, 4096, pytest.approx(4096 / (100 * US)))
    assert "33.3%" in run_cli("summary", tmp_path).stdout


def test_a_step_lasts_until_its_kernels_have_run(tmp_path):
    trace = KinetoFile(0)
    for step in (1, 2):
        trace.step(step, step * MS, MS)
        trace.kernel("gemm", (5 * step - 3) * MS, 5 * MS, {"correlation": trace.launch(step * MS + US)})
    (rank,) = cli_json("summary", trace.write(tmp_path / "trace.json"))["overlap"]
    assert [pick(step, *PARTS) for step in rank["steps"]] == [(5 * MS, 0, 0, MS), (5 * MS, 0, 0, 0)]


def write_late_rank(folder, with_seq, with_groups=True, skews=(0, 7 * MS, -3 * MS, 0)):
    """Rank 2 comes 2 ms late to each of 60 AllReduces, and every rank's profiler sees another stretch of them."""
    for rank, skew in enumerate(skews):
        trace, dice, now = KinetoFile(rank, 4), random.Random(1), 100 * MS
        for call in range(60):
            now += 3 * MS + dice.randrange(MS)
            start, end = now + skew + (2 * MS if rank == 2 else 0), now + skew + 2100 * US
            args = record("allreduce", 1000, [0, 1, 2, 3], **({"Seq": call + 1} if with_seq else {}))
            if rank <= call < 57 + rank:
                trace.call("AllReduce", start - 30 * US, start, end - start, args if with_groups else {})
        trace.write(folder / f"{rank}.json")


@pytest.mark.parametrize("with_seq", [False, True])
def test_matches_ranks_whose_windows_and_clocks_differ(tmp_path, with_seq):
    write_late_rank(tmp_path, with_seq)
    ends = {}
    for op in cli_json("ops", tmp_path):
        assert op["seq"] == op["order"] + op["rank"]
        end_ns = op["end_ns"] + op["clock_offset_ns"]
        assert ends.setdefault(op["seq"], end_ns) == end_ns
    assert cli_json("summary", tmp_path)["rows"][0]["algbw_gbs"] == pytest.approx(4000 / (100 * US))
    assert [straggler["rank"] for straggler in cli_json("stragglers", tmp_path)["stragglers"]] == [2]
    assert cli_json("doctor", tmp_path)["findings"] == []


@pytest.mark.parametrize(("skews", "size"), [((0, 0, 0, 0), 4), ((0, 0, 700 * US, 700 * US), None)])
def test_takes_nameless_kernels_for_one_group_only_if_they_end_together(tmp_path, skews, size):
    write_late_rank(tmp_path, with_seq=False, with_groups=False, skews=skews)
    assert {op.get("comm_size") for op in cli_json("ops", tmp_path)} == {size}
    assert ("cannot be matched across ranks" in run_cli("summary", tmp_path).stderr) == (size is None)


def test_each_window_of_profiling_is_a_job(tmp_path):
    for window in (1, 2):
        for rank in range(2):
            trace = KinetoFile(rank)
            trace.call("AllReduce", window * 900 * MS, window * 901 * MS, MS, record("allreduce", window, [0, 1]))
            trace.write(tmp_path / "run" / f"host_{rank}.{window}.pt.trace.json")
    assert [pick(op, "rank", "count") for op in cli_json("ops", tmp_path)] == [(0, 2), (1, 2)]
    assert "holds 2 jobs" in run_cli("summary", tmp_path).stderr


def whole_trace():
    trace = KinetoFile(0)
    for index in range(1, 1500):
        trace.kernel(NCCL_KERNEL.format("AllReduce"), index * MS, US, {"note": 'a "quoted" \\'})
    return trace.text().encode()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (lambda whole: whole[: len(whole) // 2], "cut off after"),
        (lambda whole: whole[:-2], "cut off after"),
        (lambda whole: gzip.compress(whole)[:2000], "cut off after"),
        (lambda whole: whole.replace(b'"ph": "X",', b'"ph" "X"'), "damaged at byte"),
        (lambda whole: whole.replace(b'"rank": 0', b'"rank": 9000000000'), "ranks are supported"),
        (lambda whole: b"", "is empty"),
        (lambda whole: b'{"name": "package", "version": 1}', "not a PyTorch profiler trace"),
        (lambda whole: b"[1, 2]", "not a PyTorch profiler trace"),
        (lambda whole: b'{"traceEvents": [{"ph": "X", "cat": "v8", "ts": 1, "dur": 1}]}', "another program's"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, contents, message):
    (tmp_path / "bad.json").write_bytes(contents(whole_trace()))
    result = run_cli("summary", tmp_path, status=2)
    assert "bad.json" in result.stderr and message in result.stderr and not result.stdout

    (tmp_path / "good.json").write_bytes(whole_trace())
    result = run_cli("ops", tmp_path, "--json")
    assert "left out" in result.stderr and message in result.stderr
    assert len(result.stdout.splitlines()) == 1499


def test_no_damage_crashes_the_reader(tmp_path):
    trace, dice = KinetoFile(0, distributedInfo={"pg_config": [{"pg_name": "0", "ranks": [0, 1]}]}), random.Random(7)
    trace.step(1, 0, 9 * MS)
    trace.kernel("gemm", MS, MS, {"correlation": trace.launch(US)})
    trace.host("user_annotation", "nccl:send 0->1", MS - US, 5 * US, {"Input Dims": [[4]], "Input type": ["float"]})
    trace.call("SendRecv", MS, 2 * MS, MS, record("send", 4, [0, 1], Rank=1, In_split_size="[1, 2]"), on_kernel=True)
    trace.call("AllGather", 3 * MS, 4 * MS, MS, record("all_gather", 4, [0, 1], Seq=1))
    words = json.dumps(json.loads(trace.text())).replace(",", " ,").split(" ")
    for number in range(300):
        damaged = list(words)
        for _ in range(2):
            damaged[dice.randrange(len(words))] = dice.choice(
                ["-1", "0", "77", "9" * 18, '"["', '"{"', "[]", "{}", "1e99"]
            )
        (tmp_path / f"{number}.json").write_text(" ".join(damaged))
    # One run reads them all and builds every job.
    run_cli("summary", tmp_path)


# The first rank's kernels and the sum of their durations.
REAL_KERNELS = {
    "dlrm-8rank": ({"AlltoAll": 5, "AllReduce": 3}, "5798"),
    "hta-2022-legacy": ({"AlltoAll": 42, "SendRecv": 1, "AllReduce": 21}, "251341"),
    "hta-ddp-pgmeta": ({"AllReduce": 15, "Broadcast": 6}, "46876.493"),
    "tracelens-b200-allgather": ({"AllGather": 1}, "21.953"),
}
# Each rank's overlap in percent, by HTA 0.5.0 with its default options.
HTA_OVERLAPS = {
    "dlrm-8rank": [4.50, 2.47, 7.88, 3.31, 0.56, 0.64, 7.56, 9.51],
    "hta-2022-legacy": [68.80],
    "hta-ddp-pgmeta": [14.31],
    "tracelens-b200-allgather": [0.0],
}


@pytest.mark.parametrize("name", REAL_KERNELS)
def test_real_traces_give_their_kernels(optional_data, name):
    counts, sum_us = REAL_KERNELS[name]
    ops = cli_json("ops", optional_data(name))
    first = [op for op in ops if op["rank"] == ops[0]["rank"]]
    assert Counter(op["op"] for op in first) == counts
    assert sum(op["dur_ns"] for op in first) == Decimal(sum_us) * US


def as_hta_sees_it(path, folder):
    """It drops the last of several steps with the kernels that it launched, and rounds times inwards."""
    trace = json.loads(gzip.decompress(path.read_bytes()))
    by_category = defaultdict(list)
    for event in trace["traceEvents"]:
        by_category[event.get("cat")].append(event)
    *steps, last = (event for event in by_category["user_annotation"] if event["name"].startswith("ProfilerStep"))
    dropped = {event["args"]["correlation"] for event in by_category["cuda_runtime"] if event["ts"] >= last["ts"]}
    kernels = [event for event in by_category["kernel"] if event["args"]["correlation"] not in dropped]
    for event in kernels:
        start, end = math.ceil(event["ts"]), math.floor(event["ts"] + event["dur"])
        event.update(ts=start, dur=max(0, end - start))
    (folder / "trace.json").write_text(
        json.dumps({**trace, "traceEvents": steps + kernels + by_category["cuda_runtime"]})
    )
    return folder


@pytest.mark.parametrize("name", HTA_OVERLAPS)
def test_overlap_agrees_with_htas_on_the_same_steps(optional_data, tmp_path, name):
    folder = optional_data(name)
    if name.startswith("hta"):  # the others have one step or none
        folder = as_hta_sees_it(*folder.glob("*.gz"), tmp_path)
    overlaps = [rank["overlap_percent"] for rank in cli_json("summary", folder)["overlap"]]
    assert overlaps == pytest.approx(HTA_OVERLAPS[name], abs=0.005)


def test_overlap_agrees_with_htas_on_all_steps(optional_data):
    (rank,) = cli_json("summary", optional_data("hta-2022-legacy"))["overlap"]
    assert rank["overlap_percent"] == pytest.approx(69.07, abs=0.005)  # with include_last_profiler_step=True


def test_real_traces_give_their_groups_and_sizes(optional_data):
    longest = max(cli_json("ops", optional_data("hta-ddp-pgmeta")), key=lambda op: op["dur_ns"])
    assert pick(longest, "op", "count", "comm_label", "comm_size") == ("AllReduce", 2049000, "default_pg:0", 2)
    (gather,) = cli_json("ops", optional_data("tracelens-b200-allgather"))
    assert pick(gather, "count", "dtype", "bytes", "comm_size") == (25136, "bfloat16", 2 * 201088, 8)
    assert sum(row["calls"] for row in cli_json("summary", optional_data("dlrm-8rank"))["rows"]) == 8
