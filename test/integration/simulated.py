"""Jobs from the simulator, for sizes and faults that the real NCCL cannot play here."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path
from typing import Any

from harness import BUILD


def make_job(folder: Path, **options: object) -> Any:
    """Writes a job's traces with make-job's options, and returns what it planted."""
    words = [word for name, value in options.items() for word in ("--" + name.replace("_", "-"), str(value))]
    return json.loads(subprocess.run([BUILD / "make-job", folder, *words], capture_output=True, check=True).stdout)
