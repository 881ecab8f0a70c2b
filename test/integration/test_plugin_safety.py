"""The plugin cannot harm the job, and says exactly what it has lost."""

import os
import random
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from harness import PLUGIN, read_lines, sanitizer_runtimes
from plugin_harness import Host

SANITIZED = bool(sanitizer_runtimes())
both_encodings = pytest.mark.parametrize("compress", [0, 1])
unsanitized = pytest.mark.skipif(SANITIZED, reason="a sanitizer's runtime changes what this looks at")


@pytest.fixture
def start_host(tmp_path):
    """Starts plugin-host with settings such as LEVEL="calls", and runs some commands."""
    hosts = []

    def start(*commands, stderr=None, **settings):
        env = {f"NCCL_PROFILER_{name}": value for name, value in settings.items()}
        hosts.append(Host(tmp_path / str(len(hosts)), env, stderr))
        hosts[-1].do(*(commands or ("load", "init")))
        return hosts[-1]

    yield start
    for host in hosts:
        host.kill()


def assert_all_accounted_for(host, calls):
    """Every call has one line or lies in a lost range, and the counts add up."""
    orders, losses = [op["order"] for op in host.ops], [line for line in host.lines("lost") if "ops" in line]
    assert len(orders) == len(set(orders))
    assert len(orders) + sum(line["ops"] for line in losses) == calls
    in_ranges = {
        order for line in losses if line["ops"] for order in range(line["first_order"], line["last_order"] + 1)
    }
    assert in_ranges | set(orders) == set(range(calls))


def timed_ops(host):
    return host.count(b',"dur_ns":10}')


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


# The library and the process


@unsanitized
def test_the_library_exports_seven_tables_and_needs_only_the_c_library():
    exported = [line.split()[-1] for line in output_of("nm", "-D", "--defined-only", PLUGIN).splitlines()]
    assert exported == [f"ncclProfiler_v{version}" for version in range(1, 8)]
    dynamic = output_of("readelf", "-d", PLUGIN)
    assert all(re.match(r"lib(c|m|dl|pthread)\.so|ld-linux", name) for name in re.findall(r"NEEDED.*\[(.*)]", dynamic))
    assert "NODELETE" in dynamic
    assert "STATIC_TLS" not in dynamic
    imported = set(re.findall(r" U (\w+)", output_of("nm", "-D", PLUGIN)))
    assert not imported & {"sigaction", "signal", "socket", "shm_open", "fork", "setenv", "exit"}


@unsanitized
def test_its_threads_block_signals_and_it_uses_no_handler_and_no_shared_memory(start_host):
    def signals(folder, key):
        return int(re.search(rf"{key}:\s+(\w+)", (folder / "status").read_text())[1], 16) & 0x7FFFFFFF

    host = start_host("load", "init", "ops 10", "flush")
    process = Path(f"/proc/{host.process.pid}")
    assert (signals(process, "SigCgt"), signals(process, "SigBlk")) == (0, 0)
    others = [task for task in (process / "task").iterdir() if task.name != process.name]
    unblockable = 1 << signal.SIGKILL - 1 | 1 << signal.SIGSTOP - 1
    assert [signals(task, "SigBlk") | unblockable for task in others] == [0x7FFFFFFF] * 2
    assert "/dev/shm" not in (process / "maps").read_text()


def test_a_closed_stderr_does_not_end_the_job(start_host):
    reading, writing = os.pipe()
    os.close(reading)
    host = start_host("load", "init", "ops 10", stderr=writing, LEVEL="nonsense")
    os.close(writing)
    host.exit()
    assert timed_ops(host) == 10


@unsanitized
def test_init_succeeds_and_the_job_goes_on_with_no_memory_for_the_plugin(start_host):
    host = start_host("load", "memory_limit 20000000", "init", "ops 10", "finalize")
    host.exit()
    assert ["not traced" in warning for warning in host.warnings] == [True]


def test_too_little_shared_memory_falls_back_to_calls(start_host):
    host = start_host("load", "shm_mib 64", "init", "ops 3", "shm_mib 9000", "init", "ops 3")
    assert host.do("kernel_events") == 0
    host.exit()
    assert [op["untimed"] for op in host.ops] == ["small_shm"] * 6
    assert [line["level"] for line in host.lines("header")] == ["calls"]
    assert [line["code"] for line in host.lines("note")] == ["small_shm"]
    assert ["--shm-size" in warning for warning in host.warnings] == [True]


def test_shared_memory_is_kept_for_communicators_that_have_not_been_used_yet(start_host):
    host = start_host("load", "shm_mib 100", "init", "ops 1", "init")
    assert host.do("kernel_events") == 1
    assert host.do("init", "kernel_events") == 0


def test_unloading_and_loading_again_continues_the_trace(start_host):
    host = start_host(*("load", "init", "ops 10", "finalize", "ops 1", "unload") * 3)
    host.exit()
    assert [(op["order"], op["seq"]) for op in host.ops] == [(order, order % 10) for order in range(30)]


def test_forked_children_write_nothing_and_never_block(start_host):
    host = start_host("load", "init", "ops 10", "stream 50")
    assert host.do("fork 20") == 0
    host.exit()
    orders = [op["order"] for op in host.ops]
    assert orders == list(range(len(orders)))
    assert (len(host.lines("comm")), len(host.lines("end"))) == (2, 1)


def test_callbacks_may_go_on_during_exit(start_host):
    host = start_host("ops_at_exit", "load", "init", "stream 0")
    host.exit()
    assert sum(op["comm"].endswith("01") for op in host.ops) == 5
    assert host.lines()[-1]["type"] == "end"


@pytest.mark.parametrize("lingers", [False, True])
def test_finalize_leaves_everything_on_disk_for_a_process_that_is_then_killed(start_host, lingers):
    host = start_host("load", "init", "ops 100", "finalize", COMPRESS=1)
    size = host.files[0].stat().st_size
    host.wait_until(lambda: not lingers or host.files[0].stat().st_size > size)
    host.kill()
    assert len(host.ops) == 100
    assert output_of("zstd", "-dc", *host.files)


# Load


def test_an_exit_right_after_many_calls_loses_none(start_host):
    host = start_host("load", "init", "ops 2000")
    host.exit()
    assert (timed_ops(host), host.lines("lost")) == (2000, [])


def test_a_ring_that_is_too_small_loses_calls_exactly_and_shifts_no_number(start_host):
    host = start_host("load", "init", "ops 2000", "flush", "ops 2000", "flush", "ops 5", BUFFER_BYTES="32K")
    host.exit()
    assert {line["reason"] for line in host.lines("lost")} == {"ring_full"}
    assert_all_accounted_for(host, 4005)
    assert all(op["seq"] == op["order"] and op.get("dur_ns", 10) == 10 for op in host.ops)
    assert {op.get("state") for op in host.ops} <= {None, "unknown"}, "a dropped end must not look like a hang"
    assert ["NCCL_PROFILER_BUFFER_BYTES" in warning for warning in host.warnings] == [True]


def test_kernel_events_may_come_from_other_threads(start_host):
    number = 10_000 if SANITIZED else 100_000
    host = start_host("load", f"four_threads {number}", BUFFER_BYTES="64M")
    # The plugin holds an exit up only briefly, which on a busy machine is not enough for this many lines.
    host.wait_until(lambda: host.count(b'{"type":"op"') >= 2 * number)
    host.exit()
    assert host.count(b'{"type":"op"') == timed_ops(host) == 2 * number


def test_operations_that_never_get_an_event_are_written_once_too_many_are_open(start_host):
    host = start_host("load", "init", *("enqueue 10000", "flush") * 7)
    assert host.count(b'"state":"unknown","untimed":"unfinished"') == 70_000 - 65_536


@pytest.mark.parametrize("rounds", [10, pytest.param(100, marks=pytest.mark.heavy)])
@unsanitized
def test_channels_that_never_report_cost_no_memory_and_no_pair(start_host, rounds):
    host = start_host(MAX_BYTES="4G")  # with their `pending` lines, a million pairs outgrow the default
    # The plugin keeps the room of its largest backlog. Frequent flushes keep that small, however busy the machine is.
    sizes = [host.do(*("pairs 200", "flush") * 50, "resident_kib") for _ in range(rounds)]
    host.do("finalize")
    assert host.count(b',"min_dur_ns":10,') == host.count(b'{"type":"op"') == 20_000 * rounds
    # A leak grows in every round.
    growth_kib = sorted(after - before for before, after in zip(sizes, sizes[1:]))
    assert growth_kib[len(growth_kib) // 3] < 64, sizes
    assert sizes[-1] - sizes[0] < 2048, sizes


def test_ten_thousand_short_lived_threads_share_a_few_rings(start_host):
    number = 1000 if SANITIZED else 10_000
    host = start_host("load", "init", "short_threads 100", "flush")
    before = host.do("resident_kib")
    grown = host.do(f"short_threads {number}", "finalize", "resident_kib") - before
    assert SANITIZED or grown < 4096
    assert timed_ops(host) == 100 + number


def test_threads_that_share_a_slot_of_the_table_keep_their_own_rings(start_host):
    number = 100 if SANITIZED else 1100  # more than the table has slots
    host = start_host("load", f"many_threads {number}", f"many_threads {number}", "flush", BUFFER_BYTES="32M")
    host.exit()
    assert timed_ops(host) == 4 * number


def test_a_thousand_communicators_twice_over(start_host):
    number = 100 if SANITIZED else 1000
    host = start_host("load", f"comms {number}", f"comms {number}")
    host.exit()
    assert [(op["seq"], op["dur_ns"]) for op in host.ops] == [(0, 10)] * 2 * number
    assert len({op["comm"] for op in host.ops}) == len(host.lines("comm_end")) == 2 * number


# The disk


def test_an_unwritable_folder_gets_one_warning_and_tracing_begins_when_it_can(start_host, tmp_path):
    (tmp_path / "in-the-way").touch()
    host = start_host("load", "init", "ops 10", "flush", DIR=tmp_path / "in-the-way" / "traces")
    host.wait_until(lambda: host.warnings)
    (tmp_path / "in-the-way").unlink()
    host.wait_until(lambda: host.lines("lost"))
    host.do("ops 10")
    host.exit()
    assert_all_accounted_for(host, 20)
    assert [line["part"] for line in host.lines("header")] == [0]
    [warning] = host.warnings
    assert all(words in warning for words in (str(host.folder), "Not a directory", "NCCL_PROFILER_DIR"))


@pytest.mark.parametrize(
    ("fault", "compress"), [("full", 0), pytest.param("full", 1, marks=pytest.mark.heavy), ("nearly_full", 0)]
)
def test_a_full_disk_leaves_a_recorded_gap(start_host, fault, compress):
    host = start_host("load", "init", "ops 10", "flush", f"disk_{fault}", COMPRESS=compress)
    host.wait_until(lambda: host.do("flush") or host.warnings)
    host.do("ops 10", "flush", "disk_good")
    host.wait_until(lambda: host.lines("lost"))
    host.do("ops 10")
    host.exit()
    assert [op["order"] for op in host.ops] == [*range(10), *range(20, 30)]
    assert_all_accounted_for(host, 30)
    assert {line["reason"] for line in host.lines("lost")} == {"disk"}
    assert len(host.warnings) == 1
    assert compress or all(path.read_bytes().endswith(b"\n") for path in host.files)


@both_encodings
def test_a_nearly_full_disk_gets_a_last_line_that_says_so(start_host, compress):
    host = start_host("load", "init", "ops 10", "flush", "disk_nearly_full", COMPRESS=compress)
    host.wait_until(lambda: host.do("flush") or host.warnings)
    assert host.lines()[-1]["code"] == "disk_full"


def test_a_file_size_limit_sends_no_signal_and_tracing_goes_on_in_a_new_part(start_host):
    host = start_host("file_size_limit 20000", "load", "init", "ops 10", "flush", "ops 100", "flush")
    host.wait_until(lambda: host.lines("lost"))
    host.do("ops 10")
    host.exit()
    assert_all_accounted_for(host, 120)
    assert ["File too large" in warning for warning in host.warnings] == [True]


def test_a_deleted_folder_is_made_again(start_host):
    host = start_host("load", "init", "ops 10", "flush")
    shutil.rmtree(host.folder)
    host.wait_until(lambda: host.do("flush") or host.lines("lost"))
    assert_all_accounted_for(host, 10)


def test_a_blocked_write_gets_one_warning_and_a_recorded_gap(start_host):
    host = start_host("load", "init", "flush", "disk_blocked", "ops 10", STALL_SECONDS=0.1)
    host.wait_until(lambda: host.warnings)
    host.do("ops 9000", "flush", "disk_good")
    host.wait_until(lambda: host.count(b'"reason":"disk"'))
    host.do("ops 10")
    host.exit()
    assert_all_accounted_for(host, 9020)
    assert ["blocked" in warning for warning in host.warnings] == [True]


def test_a_write_that_never_returns_holds_up_neither_finalize_nor_exit(start_host):
    host = start_host("load", "init", "disk_blocked", "ops 10")
    host.wait_until(lambda: host.do("blocked_writes"))
    host.do("comms 100", "finalize")  # were each to wait its full time, this would outlast the test
    host.exit()
    assert host.ops == []


def test_the_file_is_synced_once_in_a_stall(start_host):
    host = start_host("load", "init", "ops 10", "hang")
    host.wait_until(lambda: host.do("syncs"))
    assert [line["state"] for line in host.lines("pending")] == ["started"]
    host.do("flush", "flush")
    assert host.do("syncs") == 1


@both_encodings
def test_a_killed_job_leaves_whole_lines_with_no_hole(start_host, compress):
    dice = random.Random(compress)
    for _ in range(3):
        host = start_host("load", "stream 100", COMPRESS=compress)
        made = host.do("streamed") + 1
        host.wait_until(lambda: len(host.ops) >= made)  # noqa: B023
        time.sleep(dice.uniform(0, 0.05))
        host.kill()
        assert [op["order"] for op in host.ops] == list(range(len(host.ops)))


@both_encodings
def test_rotation_keeps_to_the_limit_and_each_part_stands_alone(start_host, compress):
    limit, rounds = 64 << 10, 60 if compress else 6
    host = start_host("load", "init", "ops 1", "hang", MAX_BYTES="64K", COMPRESS=compress)
    host.wait_until(lambda: host.lines("pending"))
    host.do("init", *("ops 200", "flush") * rounds)
    host.exit()
    assert limit / 2 < sum(path.stat().st_size for path in host.files) <= limit
    assert_all_accounted_for(host, 2 + 200 * rounds)
    assert {line["reason"] for line in host.lines("lost")} == {"rotated"}
    parts = [read_lines(path) for path in host.files]
    first = parts[0][0]["part"]
    assert [(lines[0]["type"], lines[0]["part"]) for lines in parts] == [
        ("header", first + i) for i in range(len(parts))
    ]
    for lines in parts[:-1]:
        before = lines[: [line["type"] for line in lines].index("op")]
        assert {line["comm"] for line in lines if "order" in line} <= {line.get("comm") for line in before}
        assert {"clock", "pending"} <= {line["type"] for line in before}
    assert host.warnings == []
