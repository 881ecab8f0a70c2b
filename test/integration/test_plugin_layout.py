"""include/nccl_profiler/nccl_abi.h agrees with NCCL's debug information and with NVIDIA's headers."""

import re
import subprocess

import pytest
from harness import BUILD


def layout(library):
    """Enumerators go by a name that both sides share."""
    text = subprocess.run([BUILD / "dump-layout", library], capture_output=True, text=True, check=True).stdout
    facts = {}
    for name, *numbers in map(str.split, text.splitlines()):
        is_enumerator = len(numbers) == 1
        facts[re.sub(r"^(k|ncclProfiler?)|_v4$", "", name).lower() if is_enumerator else name] = numbers
    return facts


def compare(library):
    """Returns the ABI versions that the library declares."""
    own, theirs = layout(BUILD / "libown-layout.so"), layout(library)
    versions = {int(name[-3]) for name in theirs if re.fullmatch(r"ncclProfilerEventDescr_v\d_t", name)}
    # The header declares these members for all versions, and the plugin reads them only where NCCL has them.
    later = r"_v3_t\.kernelCh\.pTimer|_v[56]_t\.(coll|p2p)Api\.userTag"
    wanted = [name for name in own if name.split(".")[0] in theirs and not re.search(later, name)]
    assert {name: theirs.get(name) for name in wanted} == {name: own[name] for name in wanted}
    assert {"kernelch" if max(versions) >= 3 else "proxystep", "proxystepsendwait"} <= set(wanted)
    assert f"ncclProfiler_v{max(versions)}_t.init" in wanted
    return versions


def test_the_declarations_match_the_debug_information_of_nccl(nccl):
    newest = sum(map(nccl.at_least, ("2.23", "2.24", "2.26", "2.27", "2.28", "2.29", "2.31")))
    assert compare(nccl.folder / "libnccl.so.2") == set(range(1, newest + 1))


def test_the_declarations_match_the_headers_of_nvidia():
    if not (BUILD / "libnvidia-layout.so").exists():
        pytest.skip("needs NVIDIA's headers: configure with -DNCCL_PROFILER_NVIDIA_HEADERS=FOLDER")
    assert compare(BUILD / "libnvidia-layout.so")
