"""Measures the workflow planner and runner, and writes the tables of docs/workflows.md."""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from devices import devices
from overlap import overlap
from page import PAGE, processor, replace_block
from plans import large, published

_ON_DATA = {"published": published, "large": large, "devices": devices}
_NEEDED = ("published_table_6_4.csv", "Montage_1000.xml", "canonicalgraph_task_exe_time.csv")


def main() -> None:
    parts = [*_ON_DATA, "pipeline"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append", help="may be repeated")
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("COSCHED_DATA"), help="default: $COSCHED_DATA"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    data = options.data and options.data.resolve()
    missing = [name for name in _NEEDED if not (data and any(data.rglob(name)))]
    for part in options.only or parts:
        if part in _ON_DATA and missing:
            print(f"skipped {part}: --data or COSCHED_DATA names no folder with {missing[0]}")
            continue
        text = _ON_DATA[part](data, options.seed) if part in _ON_DATA else overlap()
        text += f"\n\nMeasured on {len(os.sched_getaffinity(0))} cores ({processor()})."
        print(text, end="\n\n")
        replace_block(part, text, PAGE.with_name("workflows.md"))


if __name__ == "__main__":
    main()
