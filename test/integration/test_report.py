"""`report` writes one page that works offline and agrees with the command line."""

import itertools
import json
import math
import re

import pytest
import scenarios_stragglers as scenarios
from browser import Browser
from harness import cli_json, run_cli, trace_files
from made_traces import MS, save, world
from simulated import make_job

HOSTILE = "</script><b>"
UNITS = {"µs": 1e-6, "ms": 1e-3, "s": 1, "B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "GB/s": 1}
TIMES = "\N{MULTIPLICATION SIGN}"
heavy = pytest.mark.heavy


def write_report(traces, folder):
    page = folder / "report.html"
    run_cli("report", traces, "-o", page)
    return page


def page_data(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text(), re.DOTALL)[1])


def shows(text, value):
    """Whether a figure such as "12.34 ms" is `value`, rounded to the digits shown."""
    digits, _, unit = text.replace(",", "").partition(" ")
    scale = UNITS[unit] if unit else 1
    return abs(float(digits) * scale - value) <= 0.501 * 10.0 ** -len(digits.partition(".")[2]) * scale


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


def assert_clean(browser, page):
    assert browser.errors == []
    assert browser.requests == [page.as_uri()]
    text = browser.evaluate("document.querySelector('main').innerText")
    assert not re.search(r"\b(NaN|undefined|null|Infinity)\b", text)


def test_the_page_holds_its_data_scripts_and_licence(tmp_path):
    make_job(tmp_path / "traces", steps=12, straggler=3, world_name=HOSTILE + "<!--{{data}}")
    page = write_report(tmp_path / "traces", tmp_path)
    html, data = page.read_text(), page_data(page)
    assert html.count("</script>") == 3
    assert not re.search(r"<(script|link|img)[^>]*(src|href)=\"(?!data:)", html)
    assert "Mike Bostock\nAll rights reserved." in html
    assert data["comms"][0]["label"] == HOSTILE + "<!--{{data}}"
    assert data["stragglers"] == cli_json("stragglers", tmp_path / "traces")
    assert (data["steps"]["source"], data["steps"]["count"]) == ("pattern", 12)


@pytest.mark.parametrize("named", [0, 1])
def test_the_page_the_summary_and_the_metrics_have_the_same_families(tmp_path, named):
    traces = tmp_path / "traces"
    make_job(traces, ranks=8, tensor=2, pipeline=2, steps=2, named=named)
    names = [comm["family"] for comm in cli_json("summary", traces)["comms"]]
    assert set(names) == set(re.findall(r'comm="([^"]+)"', run_cli("metrics", traces).stdout))
    families = page_data(write_report(traces, tmp_path))["families"]
    assert [len(family) for family in families] == [1, 4, 4, 4]
    assert families == [[at for at, name in enumerate(names) if name == one] for one in dict.fromkeys(names)]


def test_the_page_does_not_grow_with_the_jobs_length(tmp_path):
    sizes = []
    for steps in (900, 9000):
        make_job(tmp_path / str(steps), ranks=2, steps=steps)
        page = write_report(tmp_path / str(steps), tmp_path)
        periods = page_data(page)["steps"]["periods"]
        assert sum(period["steps"] for period in periods) == steps
        sizes.append(page.stat().st_size)
    assert sizes[1] < 1.2 * sizes[0]


def test_refuses_to_overwrite_a_trace_or_to_write_nowhere(tmp_path):
    make_job(tmp_path, ranks=2)
    trace = trace_files(tmp_path)[0]
    before = trace.read_bytes()
    assert trace.name in run_cli("report", tmp_path, "-o", trace, status=2).stderr
    assert trace.read_bytes() == before
    assert "report.html" in run_cli("report", tmp_path, "-o", trace / "report.html", status=2).stderr


@heavy
@pytest.mark.nccl(min="2.27", once=True)
def test_a_real_jobs_page_equals_the_command_line(run_job, browser, tmp_path):
    job = run_job(scenarios.grid, ranks=4, args={"steps": 20, "delay_s": 0.04, "late": [2], "name": HOSTILE})
    stragglers, summary = job.json("stragglers"), job.json("summary")
    page = write_report(job.traces, tmp_path)
    browser.open(page)

    assert stragglers["stragglers"][0]["rank"] == 2
    assert " ".join(browser.texts(".verdict:first-child h3, .verdict:first-child p")) == stragglers["messages"][0]
    assert "20 steps, found from a pattern of 2 calls" in browser.texts("#time .lead")[0]

    ranks = browser.table("#rank-table")
    assert (len(ranks), ranks[0]["Rank"]) == (4, "2straggler")
    for shown in ranks:
        rank = stragglers["ranks"][int(shown["Rank"][0])]
        for heading, key in (("Transfer", "transfer_s"), ("Waiting", "wait_s"), ("Delay caused", "delay_s")):
            assert shows(shown[heading], rank[key]), (shown, rank)

    labels = {comm["comm"]: comm["label"] for comm in summary["comms"]}
    operations = {shown["Communicator"]: shown for shown in browser.table("#operation-table")}
    assert len(operations) == len(summary["rows"]) == 4
    for row in summary["rows"]:
        shown = operations[labels[row["comm"]]]
        expected = {
            "Calls": row["calls"],
            "Mean size": row["bytes"],
            "Size of all calls": row["bytes"] * row["calls"],
            "Transfer of all calls": row["transfer_s"],
            "Latency of all calls": row["transfer_s"] + row["wait_s"],
            "Mean transfer": row["transfer_s"] / row["timed_calls"],
            "Bus bandwidth": row["busbw_gbs"],
        }
        assert all(shows(shown[heading], value) for heading, value in expected.items()), (shown, expected)

    assert browser.hover("#heat-map .surface", 0.9, 0.6)[""] == "Rank 2 · node0 · GPU 2"
    # How many lanes each track has depends on the run, so the pointer goes down through all of them.
    tips = [browser.hover("#moments .surface", 0.5, down / 20) for down in range(1, 20)]
    waiter = {tip.get(""): tip for tip in tips}["AllReduce on rank 3"]
    assert waiter["Members"] == "2\N{EN DASH}3"
    assert waiter["Count"] == f"16,384 {TIMES} float32"
    assert waiter["Communicator"] == f"{HOSTILE}[2-3]"
    assert waiter["Waiting"].endswith("for rank 2")
    assert "GB/s" in waiter["Bus bandwidth"]

    browser.choose("#filter", f"{HOSTILE}[2-3]")
    assert [shown["Communicator"] for shown in browser.table("#operation-table")] == [f"{HOSTILE}[2-3]"]
    assert browser.texts(".gpu.member, .gpu.slow") == ["2", "3"]
    assert [text for text in browser.texts("b") if HOSTILE in text or not text] == []
    assert browser.evaluate("document.scripts.length") == 3
    assert_clean(browser, page)


@heavy
def test_only_kernels_that_overlap_get_a_second_lane(browser, tmp_path):
    heights = []
    for second_start_ms in (30, 10, 22):  # after the first call's kernel, before it, and during it
        traces = world(2)
        for rank, trace in enumerate(traces):
            trace.comm(2, rank, 2).op(1, "AllReduce", 4096, 20 * MS, 5 * MS, call_ns=trace.clock(0))
            trace.op(2, "AllReduce", 4096, second_start_ms * MS, 5 * MS).beat(40 * MS, "end")
        browser.open(write_report(save(tmp_path / str(second_start_ms), traces), tmp_path))
        heights.append(browser.evaluate("document.querySelector('#moments .surface').getBBox().height"))
    assert heights[0] == heights[1] < heights[2]


@heavy
def test_a_bar_says_when_its_place_in_time_is_in_doubt(browser, tmp_path):
    traces = world(3)
    for trace, error_ns in zip(traces, (273 * MS, 9000 * MS, 30_000)):
        trace.add("clock", time_ns=trace.clock(0), gpu_ns=0, error_ns=error_ns)
        trace.op(1, "AllReduce", 4096, 300 * MS, 5 * MS).beat(400 * MS, "end")
    browser.open(write_report(save(tmp_path / "traces", traces), tmp_path))
    tips = [browser.hover("#moments .surface", 0.5, down) for down in (1 / 6, 3 / 6, 5 / 6)]
    assert [tip[""] for tip in tips] == [f"AllReduce on rank {rank}" for rank in range(3)]
    assert [tip.get("Start") for tip in tips] == ["may be off by 273.0 ms", "may be off by seconds", None]


@heavy
def test_steps_add_up_to_the_ranks_totals(browser, tmp_path):
    make_job(tmp_path / "traces", ranks=4, tensor=2, steps=10, straggler=1)
    rank = cli_json("stragglers", tmp_path / "traces")["ranks"][0]
    browser.open(write_report(tmp_path / "traces", tmp_path))
    tip = browser.hover("#time-by-rank .surface", 0.12)
    for label, key in (("Transfer", "transfer_s"), ("Waiting for peers", "wait_s")):
        number, unit = tip[label].split()[:2]
        assert float(number) * UNITS[unit] * 10 == pytest.approx(rank[key], rel=0.01)


@heavy
def test_a_thousand_ranks_with_a_hang(browser, tmp_path):
    shape = {"ranks": 1024, "tensor": 8, "pipeline": 4, "layers": 1, "microbatches": 1, "steps": 30}
    make_job(tmp_path / "traces", **shape, straggler=517, fault="gpu_not_started", fault_rank=300)
    page = write_report(tmp_path / "traces", tmp_path)
    assert page.stat().st_size < 10_000_000
    browser.open(page)
    hang, slow = browser.texts(".verdict h3")[:2]
    assert cli_json("doctor", tmp_path / "traces", status=1)["findings"][0]["message"].startswith(hang)
    assert slow.startswith("Rank 517 ")
    assert (browser.texts(".gpu.fault"), browser.texts(".gpu.slow")) == (["300"], ["517"])
    assert browser.texts("#moments option")[0] == "The hang"
    assert is_above(browser, "#timeline", "#figures")
    assert browser.texts("#moments .marked.fault") == ["Rank 300"]

    ticks = browser.texts("#moments .tick")
    browser.click("#moments [aria-label='Zoom in']")
    assert browser.texts("#moments .tick") != ticks
    browser.choose("#filter", "256 groups like pipeline-0")
    assert {shown["Operation"] for shown in browser.table("#operation-table")} == {"Send/Recv"}
    assert_clean(browser, page)


def is_above(browser, upper, lower):
    top = "document.querySelector('{}').getBoundingClientRect().top".format
    return browser.evaluate(f"{top(upper)} < {top(lower)}")


@heavy
def test_the_causes_and_the_work_of_each_stage_and_replica(browser, tmp_path):
    shape = {"ranks": 24, "tensor": 2, "pipeline": 4, "microbatches": 8, "compute_us": 3000}
    make_job(tmp_path / "traces", **shape, last_stage=2)
    verdict, page = cli_json("stragglers", tmp_path / "traces"), write_report(tmp_path / "traces", tmp_path)
    browser.open(page)
    assert browser.texts("#causes .lead") == [verdict["step_message"]]
    (cause,) = browser.table("#cause-table")
    assert (cause["Cause"], cause["Ranks"]) == ("Uneven stages", "18\N{EN DASH}23")
    assert shows(cause["Each step"], verdict["causes"][0]["lost_share"] * verdict["step_s"])
    tip = browser.hover("#layout-map .surface", 0.5, 0.9)
    assert (tip[""], tip["Ranks"]) == ("Stage 3, replica 1", "20\N{EN DASH}21")
    assert shows(tip["Its work"], max(rank["work_s"] for rank in verdict["ranks"][20:22]))
    assert is_above(browser, "#causes", "#timeline")

    for chart in ("#bandwidth-by-size", "#bandwidth-by-time"):
        marks = browser.evaluate(f"[...document.querySelectorAll('{chart} .marks path')].map(m => m.__data__.mark)")
        assert len(marks) > 6
        assert min(math.dist(*pair) for pair in itertools.combinations(marks, 2)) > 10
    assert_clean(browser, page)


def test_an_all_to_all_is_one_bar_that_waits_for_the_late_rank(tmp_path):
    make_job(tmp_path / "traces", expert=8, straggler=6)
    data = page_data(write_report(tmp_path / "traces", tmp_path))
    for track in data["moments"][0]["tracks"]:
        ops = [dict(zip(data["moment_keys"], values)) for values in track["ops"]]
        assert all(one["start"] + one["duration"] <= after["start"] for one, after in itertools.pairwise(ops))
        waits = {(data["moment_words"][op["op"]], op["waited_for"]) for op in ops if op["wait"] > 5e6}
        assert waits == (set() if track["rank"] == 6 else {("AlltoAll", 6)})


@heavy
def test_the_page_of_a_comparison(browser, tmp_path):
    make_job(tmp_path / "before", call_sites=1)
    make_job(tmp_path / "after", call_sites=1, algo="TREE", algo_factor=9)
    page = tmp_path / "compare.html"
    comparison = cli_json("compare", tmp_path / "before", tmp_path / "after", "-o", page)
    browser.open(page)
    assert comparison["message"].startswith(browser.texts(".verdict h3")[0])
    assert len(browser.texts("figure")) == 5
    assert_clean(browser, page)


def use_every_control(browser):
    for option in browser.texts("#filter option")[::-1]:
        browser.choose("#filter", option)
    for option in browser.texts("#moments option"):
        browser.choose("#moments select", option)
    for figure in browser.evaluate("[...document.querySelectorAll('figure:has(.surface)')].map(node => node.id)"):
        browser.hover(f"#{figure} .surface", 0.7)
        browser.click(f"#{figure} .surface", 0.7)
    browser.evaluate("document.querySelectorAll('th, .choice button:last-child, .more').forEach(node => node.click())")


@heavy
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"level": "calls"}, "cannot be told"),
        ({"steps": 1, "layers": 1, "microbatches": 1}, "equal slices of time"),
        ({"ranks": 4, "expert": 4, "missing_file": 2, "lost": 1}, "AlltoAll"),
        ({"ranks": 4, "gpus_per_node": 1, "level": "network", "slow_link": 2}, "The link from rank 2"),
        ({"ranks": 4, "tensor": 2, "fault": "count_mismatch", "fault_step": 0}, "The hang"),
    ],
)
def test_unusual_jobs_draw_without_error(browser, tmp_path, options, words):
    make_job(tmp_path / "traces", **options)
    page = write_report(tmp_path / "traces", tmp_path)
    browser.open(page, width=700)
    assert words in browser.texts("main")[0]
    use_every_control(browser)
    assert_clean(browser, page)


@heavy
def test_pytorchs_traces_show_computation_and_overlap(browser, optional_data, tmp_path):
    traces = optional_data("dlrm-8rank")
    first = cli_json("summary", traces)["overlap"][0]
    page = write_report(traces, tmp_path)
    browser.open(page)
    tip = browser.hover("#overlap-by-rank .surface", 0.05)
    for label, key in (("Computation", "computation_ns"), ("Overlap", "overlap_ns"), ("Neither", "other_ns")):
        number, unit = tip[label].split()[:2]
        assert float(number) * UNITS[unit] * len(first["steps"]) == pytest.approx(first[key] / 1e9, rel=0.002)
    use_every_control(browser)
    assert_clean(browser, page)
