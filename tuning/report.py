"""The GPU script's results as a Markdown table.

python -m tuning.report data/h100-80gb-hbm3-gallery.json
"""

import json
import sys
from pathlib import Path

from tuning.peers import CONTRACTIONS

_PEERS = ("cupy", "torch", "torch.compile", "cublas")


def _cells(row):
    ms = row["ms"]
    if row["kernel"] in CONTRACTIONS:
        rate, share = f"{row['flops'] / ms['tuned'] / 1e9:.0f} TFLOP/s", ""
    else:
        rate, share = f"{row['bytes'] / ms['tuned'] / 1e9:.2f} TB/s", f"{ms['copy'] / ms['tuned']:.0%}"
    ratios = [f"{ms[peer] / ms['tuned']:.2f}" if peer in ms else "" for peer in _PEERS]
    return [f"{1000 * ms['tuned']:.1f}", rate, share, f"{ms['tuned'] / ms['default']:.0%}", *ratios]


def text(results):
    header = ["kernel", "size", "tuned µs", "rate", "of copy", "default", *(f"× {peer}" for peer in _PEERS)]
    table, remarks = [header, ["---"] * len(header)], []
    for row in results["rows"]:
        if "ms" in row:
            table.append([row["kernel"], row["size"], *_cells(row)])
        elif "us" in row:
            remarks.append("Host time of a call: " + ", ".join(f"{k} {us} µs" for k, us in row["us"].items()))
        else:
            remarks.append(f"{row['kernel']} {row['size']}: {row['error']}")
    origin = f"Measured on the {results['card']} at commit {results['commit']}."
    remarks.append(f"GPU tests: {results.get('tests', 'not run')}")
    return "\n".join([*(f"| {' | '.join(cells)} |" for cells in table), "", *remarks, origin])


if __name__ == "__main__":
    print(text(json.loads(Path(sys.argv[1]).read_text())))
