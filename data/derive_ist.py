"""Derive the bundled stroke trial from a CSV file of the whole database.

python data/derive_ist.py IST.csv
"""

import argparse
import hashlib
from pathlib import Path

import pandas as pd

TARGET = Path(__file__).resolve().parent.parent / "fedcvr_ray/datasets/bundled/ist.csv.gz"
COLUMNS = [
    "HOSPNUM", "COUNTRY", "AGE", "RSBP", "RDELAY", "SEX", "RCONSC", "RSLEEP", "RATRIAL", "RVISINF",
    *(f"RDEF{number}" for number in range(1, 9)), "STYPE", "OCCODE", "ID14", "DIED", "TD", "EXPDD",
]  # fmt: skip
SHA256 = "eb3df4d40dff3398fe546fc6780e9d3ba66bbb5d8cb62e3d368efd1cc99c7100"
"""Of the kept columns as CSV text, so that it holds however the source was saved."""


def main() -> None:
    parser = argparse.ArgumentParser(description="Derive the bundled stroke trial.")
    parser.add_argument("source", type=Path)
    source = parser.parse_args().source
    rows = pd.read_csv(source, usecols=COLUMNS, encoding="latin-1")[COLUMNS]
    layout = {"index": False, "float_format": "%g", "lineterminator": "\n"}
    if hashlib.sha256(rows.to_csv(**layout).encode()).hexdigest() != SHA256:
        raise SystemExit(f"{source} is not version 2 of the International Stroke Trial database.")
    rows.to_csv(TARGET, compression={"method": "gzip", "mtime": 0}, **layout)


if __name__ == "__main__":
    main()
