"""The GPU script's results as a Markdown table.

python -m tuning.report data/h100-80gb-hbm3-gallery.json
"""

import json
import sys
from pathlib import Path

from tuning.peers import CONTRACTIONS

_PEERS = ("cupy", "torch", "torch.compile", "cublas", "cub", "cusparse", "c")


def _cells(row, peers):
    ms = row["ms"]
    ours = ms.get("tuned", ms["default"])
    if row["kernel"] in CONTRACTIONS:
        rate, share = f"{row['flops'] / ours / 1e9:.0f} TFLOP/s", ""
    else:
        rate, share = f"{row['bytes'] / ours / 1e9:.2f} TB/s", f"{ms['copy'] / ours:.0%}"
    ratios = [f"{ms[peer] / ours:.2f}" if peer in ms else "" for peer in peers]
    return [
        f"{1000 * ours:.1f}",
        rate,
        share,
        f"{ours / ms['default']:.0%}" if "tuned" in ms else "untuned",
        *ratios,
    ]


def text(results):
    peers = [peer for peer in _PEERS if any(peer in row.get("ms", ()) for row in results["rows"])]
    header = ["kernel", "size", "tuned µs", "rate", "of copy", "default", *(f"× {peer}" for peer in peers)]
    table, remarks = [header, ["---"] * len(header)], []
    for row in results["rows"]:
        if "ms" in row:
            table.append([row["kernel"], row["size"], *_cells(row, peers)])
            errors = row.get("peer_errors", {}).items()
            remarks += [f"{row['kernel']} {row['size']}: {peer} failed, {error}" for peer, error in errors]
        elif "us" in row:
            remarks.append("Host time of a call: " + ", ".join(f"{k} {us} µs" for k, us in row["us"].items()))
        else:
            remarks.append(f"{row['kernel']} {row['size']}: {row['error']}")
    origin = f"Measured on the {results['card']} at commit {results['commit']}."
    remarks.append(f"GPU tests: {results.get('tests', 'not run')}")
    return "\n".join([*(f"| {' | '.join(cells)} |" for cells in table), "", *remarks, origin])


if __name__ == "__main__":
    print(text(json.loads(Path(sys.argv[1]).read_text())))
