"""Tune the gallery: a sweep over each kernel's sizes, kept so that it can be stopped and resumed.

    python tuning/campaigns.py --list
    python tuning/campaigns.py softmax matmul --sizes large awkward --trials 60 --out results
    python tuning/campaigns.py --scheduler tcp://HOST:8786

The folder gets the storage file, a table and a plot for each kernel, and for each size a table of its trials,
which `wb.replay` reads.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import workbench as wb
from workbench.kernels import GALLERY


def run(name, sizes, folder, **options):
    """Whether the campaign ran to its end."""
    entry = GALLERY[name]
    sizes = [size for size in entry.sizes if (size in sizes if sizes else size != "small")]
    sweep = wb.sweep(entry.program, sizes, entry.arguments, storage=folder / "trials.jsonl", **options)
    print(f"\n{name}\n{sweep}", flush=True)
    sweep.frame.to_csv(folder / f"{name}.csv", index=False)
    for size, result in sweep.results.items():
        result.to_csv(folder / f"{name}-{size.replace(' ', '-')}.csv")
    if sweep.results:
        sweep.plot().savefig(folder / f"{name}.png")
    return not sweep.interrupted


def cluster_at(address):
    if address is None:
        return nullcontext()
    from distributed import Client

    return Client(address)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kernels", nargs="*", help="all of them by default")
    parser.add_argument("--list", action="store_true", help="show the kernels and their sizes")
    parser.add_argument("--sizes", nargs="+", default=[], help="all but 'small' by default")
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--timeout", type=float, help="seconds for each size")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", help="such as cuda or sim:a100; the GPU, if there is one, by default")
    parser.add_argument("--scheduler", help="the address of a Dask scheduler")
    parser.add_argument("--out", type=Path, default=Path("campaigns"))
    given = parser.parse_args()
    if given.list:
        for name, entry in GALLERY.items():
            print(f"{name}: {', '.join(f'{size} {shape}' for size, shape in entry.sizes.items())}")
        return
    sizes = {size for entry in GALLERY.values() for size in entry.sizes}
    if unknown := [*set(given.kernels) - GALLERY.keys(), *set(given.sizes) - sizes]:
        parser.error(f"the gallery has no kernel or size {unknown[0]!r}; see --list")

    options = {name: getattr(given, name) for name in ("trials", "timeout", "seed", "target")}
    given.out.mkdir(parents=True, exist_ok=True)
    with cluster_at(given.scheduler) as executor:
        for name in given.kernels or GALLERY:
            if not run(name, given.sizes, given.out, executor=executor, **options):
                raise SystemExit("Interrupted. The same command resumes.")


if __name__ == "__main__":
    try:
        main()
    except wb.Error as error:
        raise SystemExit(str(error)) from None
