"""A card's records as Markdown, in the form that docs/benchmarks.md has them."""

from tuning import counters
from tuning.gpu.instructions import proven
from tuning.peers import CONTRACTIONS
from tuning.records import Record, card_in


def table(header, rows):
    return [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)]


def speeds(rows):
    """The table of kernels beside their peers. Ratios are to the tuned kernel, or else to the default."""
    peers = list(dict.fromkeys(peer for row in rows for peer in row["peers"] if peer != "copy"))
    has_wgmma = any(kernel["label"] == "wgmma" for row in rows for kernel in row["kernels"])

    def cells(row):
        ours, theirs = {kernel["label"]: kernel["time_ms"] for kernel in row["kernels"]}, row["peers"]
        ms = ours.get("tuned", ours["default"])
        if row["program"] in CONTRACTIONS:
            rate, share = f"{row['flops'] / ms / 1e9:.0f} TFLOP/s", ""
        else:
            rate, share = f"{row['bytes'] / ms / 1e9:.2f} TB/s", f"{theirs['copy'] / ms:.0%}"
        default = f"{ms / ours['default']:.0%}" if "tuned" in ours else "untuned"
        wgmma = [f"{ms / ours['wgmma']:.0%}" if "wgmma" in ours else ""] * has_wgmma
        ratios = [f"{theirs[peer] / ms:.2f}" if peer in theirs else "" for peer in peers]
        return [row["case"], f"{1000 * ms:.1f}", rate, share, default, *wgmma, *ratios, row["commit"]]

    header = ["case", "µs", "rate", "of copy", "default", *["untuned wgmma"] * has_wgmma]
    header += [*(f"× {peer}" for peer in peers), "commit"]
    return table(header, map(cells, rows)) if rows else []


def remarks(row, record):
    """What a row says that is in no table."""
    if "error" in row:
        yield f"FAILED: {', '.join([row['error'], *row.get('failed', ())])}"
        return
    yield from (f"{peer} failed, {error}" for peer, error in row.get("peer_errors", {}).items())
    yield from (f"a trial {status}" for status in row.get("failed_trials", ()))
    if "tuning_error" in row:
        yield f"not tuned, as {row['tuning_error']}"
    if "wgmma_error" in row:
        yield f"wgmma failed, {row['wgmma_error']}"
    if "us" in row:
        yield ", ".join(f"{label} {us} µs" for label, us in row["us"].items())
    if counts := [
        f"{row[kind]} {kind}" for kind in ("passed", "skipped", "right", "refused") if row.get(kind)
    ]:
        yield ", ".join(counts)
    for moment, ms in row.get("ms", {}).items():
        yield f"{moment}, it shows {ms['shown']:.4g} ms for {ms['timed']:.4g}"
    for claim in row.get("claims", ()):
        times = ", ".join(f"{ms:.4g}" for ms in claim["ms"])
        yield f'"{claim["words"]}" {"holds" if claim["holds"] else "DOES NOT HOLD"}: {times} ms'
    for run in row.get("runs", ()):
        if (run["simulator"] == "clean") != (run["sanitizer"] == "clean"):
            which = run["mistake"] + ", corrected" * run["corrected"]
            yield f"{which}: the simulator says {run['simulator']}, and {row['tool']} {run['sanitizer']}"
    if "counts" in row:
        ours = counters.counted_today(row, record, card_in(record.path.parent))
        pairs = [(name, ours[name], theirs) for name, theirs in row["counts"].items() if ours[name] != theirs]
        yield from (
            f"{name}: we count {mine:,}, and Nsight Compute {theirs:,}" for name, mine, theirs in pairs
        )


def section(folder, part):
    record = Record.of(folder, part.name)
    order = {name: place for place, name in enumerate(part.cases(False))}
    rows = sorted(record.rows, key=lambda row: order.get(row["case"], len(order)))
    failed = sum("error" in row for row in record.latest.values())
    lines = speeds([row for row in rows if "peers" in row])
    lines += [""] * bool(lines) + [
        f"- {row['case']}: {text}" for row in rows for text in remarks(row, record)
    ]
    if part.name == "instructions":
        lines += ["", f"May be in ir.PROVEN_INSTRUCTIONS: {', '.join(proven([folder])) or 'none'}"]
    return [f"## {part.name}: {len(record.latest)} run, {failed} failed", "", *lines, ""] if rows else []


def text(folder, parts):
    return "\n".join(line for part in parts for line in section(folder, part))
