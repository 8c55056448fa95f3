"""Run the benchmark groups named on the command line, and print their tables as Markdown."""

from __future__ import annotations

import argparse
import importlib
import os
import tempfile

# Latency comes first, while the caches are empty.
GROUPS = ("latency", "memory", "fusion", "tensor", "hopper", "gradients", "tuning", "examples", "sweep")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="group", help=f"any of {', '.join(GROUPS)}; all by default")
    groups = parser.parse_args().groups or GROUPS
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"unknown group {min(unknown)}")
    with tempfile.TemporaryDirectory() as caches:
        for compiler in ("PYTILE", "TRITON", "TORCHINDUCTOR", "TILELANG"):  # compile times are for an empty cache
            os.environ[f"{compiler}_CACHE_DIR"] = os.path.join(caches, compiler)
        try:
            import torch
        except ImportError:
            parser.exit(1, "The benchmark needs torch, which supplies the peers and the references.\n")
        if not torch.cuda.is_available():
            parser.exit(1, "The benchmark needs an NVIDIA GPU that torch can use.\n")
        torch.manual_seed(0)
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
        for group in sorted(set(groups), key=GROUPS.index):
            importlib.import_module(f"benchmarks.{group}").run()


if __name__ == "__main__":
    main()
