"""Runs torchfrtrace from a PyTorch wheel: fr_trace.py WHEEL ARGUMENT...

The tool is pure Python and needs nothing else of PyTorch, so its parent packages are left empty. That spares the
gigabytes of CUDA libraries that `import torch` would load.
"""

import importlib
import sys
import types

wheel = sys.argv.pop(1)
for package in ("torch", "torch.distributed"):
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].__path__ = [f"{wheel}/{package.replace('.', '/')}"]
importlib.import_module("torch.distributed.flight_recorder.fr_trace").main()
