"""`python -m tests.benchmarks [PART ...]` prints the tables of docs/performance.md."""

import argparse
import importlib
import os
import warnings

PARTS = [
    "loops",
    "episodes",
    "agents",
    "replay",
    "files",
    "datasets",
    "sources",
    "long_runs",
    "parts",
    "scale",
    "shards",
]

parser = argparse.ArgumentParser(prog="python -m tests.benchmarks")
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
parts = parser.parse_args().parts or PARTS
if unknown := set(parts) - set(PARTS):
    parser.error(f"expected parts among {PARTS}, found {sorted(unknown)}")
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
warnings.simplefilter("ignore")
for part in parts:
    importlib.import_module(f"tests.benchmarks.{part}").main()
