"""Score each row of a file with an exported model."""

import argparse
import sys
from pathlib import Path

from fedcvr_ray.cli.flags import given_units
from fedcvr_ray.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("export", type=Path, metavar="MODEL", help="a .safetensors file from fedcvr export")
    add("file", type=Path, metavar="FILE", help="rows with the schema's columns; no label needed")
    add("--site", metavar="NAME", help="whose statistics scale the rows, under site preprocessing")
    add("--model", metavar="file.py:Name", help="the torch module, if the run had one of yours")
    add(
        "--units",
        nargs="+",
        default=[],
        metavar="COLUMN=UNIT",
        help="columns in another of the schema's units, such as chol=mmol/L",
    )
    add("--out", type=Path, metavar="FILE", help="a CSV file to write (default: standard output)")


def main(args: argparse.Namespace) -> int:
    from fedcvr_ray.export.prediction import RiskModel
    from fedcvr_ray.results.escaping import never_a_formula
    from fedcvr_ray.results.packing import write_atomically

    units = given_units(args)
    if args.out:
        _check_out(args.out, [args.export, args.file])
    model = RiskModel.read(args.export, args.model)
    table = model.predict(args.file, args.site, units)
    for name in table.select_dtypes(exclude="number"):  # A class's name is the user's text.
        table[name] = table[name].map(never_a_formula)
    text = table.to_csv(index=False)
    if args.out:
        write_atomically(args.out, text.encode(), mode=0o600)  # these are patients' scores
    else:
        sys.stdout.write(text)
    return 0


def _check_out(out: Path, inputs: list[Path]) -> None:
    if not out.absolute().parent.is_dir() or (out.exists() and not out.is_file()):
        raise InputError(f"--out {out} cannot be a file. Name a file in a folder that exists.")
    if out.exists() and any(path.exists() and path.samefile(out) for path in inputs):
        raise InputError(f"--out {out} is one of the inputs. Name another file.")
