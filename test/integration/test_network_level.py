"""At level `network`, every transfer between nodes is recorded with its bytes and where its time went."""

import collections

import pytest
import scenarios_healthy as healthy
import scenarios_nccl_faults as faults
import truth

NETWORK = {"NCCL_PROFILER_LEVEL": "network"}


def test_every_transfer_has_one_line_with_its_bytes(run_job, nccl):
    wire_s = [0.001, 0.001, 0.001, 0.001]
    job = run_job(healthy.traffic_across_nodes, ranks=4, nodes=2, args={"wire_seconds": wire_s}, env=NETWORK)
    keys = ("peer", "channel", "dir", "bytes")
    if nccl.at_least("2.24"):  # 2.23 counts slots of its buffer, not slices
        keys += ("steps",)
    really = [
        (op["rank"], op["order"], *(transfer[key] for key in keys))
        for op in truth.check(job)
        for transfer in op["real"]["net"]
    ]
    lines = [line for line in job.lines("net") if "waiting" not in line]
    assert sorted((line["true_rank"], line["order"], *(line[key] for key in keys)) for line in lines) == sorted(really)
    for line in lines:
        if line["dir"] == "send" or nccl.at_least("2.27"):  # older releases lose some stops of receive steps
            assert not line.get("open_steps")
        if line["dir"] == "send":
            assert line["wire_ns"] >= 0.95 * line["bytes"] / 4096 * 1e6

    expected = collections.Counter()
    for rank, _, peer, _, direction, size, *_ in really:
        expected[rank, peer, direction] += size
    summed = collections.Counter()
    for link in job.json("summary")["links"]:
        summed[link["rank"], link["peer_rank"], link["dir"]] += link["bytes"]
    assert summed == expected


@pytest.mark.nccl(once=True)
def test_the_default_level_records_no_transfer(run_job):
    job = run_job(healthy.all_reduces, nodes=2)
    assert job.lines("op")
    assert not job.lines("net")


def test_a_dead_link_is_on_disk_while_the_job_hangs(run_job):
    def both_ends_written(job):
        return {(line["true_rank"], line["dir"]) for line in job.lines("net") if line.get("waiting") == "wire"} >= {
            (0, "send"),
            (1, "recv"),
        }

    job = run_job(faults.dead_link, nodes=2, env=NETWORK, until=both_ends_written)
    final = {(line["true_rank"], line["order"], line["channel"], line["dir"]): line for line in job.lines("net")}
    stuck = {place: line["bytes"] for place, line in final.items() if line.get("waiting") == "wire"}
    assert stuck == {(0, 1, 1, "send"): 0, (1, 1, 1, "recv"): 0}
