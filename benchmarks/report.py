"""The results as data, and as a Markdown table."""

import os
import platform

from benchmarks.arms import GROUPS, MEMORY_CASE, MEMORY_TARGET_MIB
from benchmarks.contenders import BARE, OURS, PEER
from tests.harness import cgroups


def summarise(results, runtime, rounds, groups):
    return {
        "runtime": str(runtime),
        "python": platform.python_version(),
        "machine": f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores",
        "cgroup": cgroups.host_version(),
        "rounds": rounds,
        "cases": [row for group in groups for row in _summarise_group(results, group)],
        "peak_memory_mib": round(results.peak_mib, 1),
    }


def _target(results, case):
    if case.over is None:
        return case.target
    medians = results.medians_ms(case.over)
    return round(medians[OURS] / medians[BARE] + case.target, 2)


def _summarise_group(results, group):
    """Where cost grows linearly, each further item costs the same at every size."""
    size_before, added_before = None, {}
    for case in GROUPS[group]:
        medians = results.medians_ms(case.setup)
        added = {name: median - medians[BARE] for name, median in medians.items() if name != BARE}
        row = {
            "group": group,
            "case": case.title,
            "median_ms": {name: round(median, 2) for name, median in medians.items()},
            "ratio": {name: round(medians[name] / medians[BARE], 3) for name in added},
            "target": _target(results, case),
        }
        if case.size:
            row["size"] = case.size
            row["added_ms"] = {name: round(each, 2) for name, each in added.items()}
            row["us_per_further_item"] = {
                name: round(1000 * (added[name] - before) / (case.size - size_before), 1)
                for name, before in added_before.items()
            }
            size_before, added_before = case.size, added
        yield row


def _table(cases, names, headings, last_cells):
    """With the empty line that ends it."""
    if not cases:
        return []
    rows = [["Case", "Bare runc", *names, *headings]]
    for case in cases:
        medians, ratios = case["median_ms"], case["ratio"]
        cells = [f"{ratios[name]:.2f}x ({medians[name]:.1f} ms)" if name in ratios else "" for name in names]
        rows.append([case["case"], f"{medians[BARE]:.1f} ms", *cells, *last_cells(case)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return [*(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows), ""]


def _target_cells(case):
    target = case["target"]
    return [f"{target} {_verdict(case['ratio'][OURS] <= target)}" if target else ""]


def _growth_cells(case):
    slope = case["us_per_further_item"].get(OURS)
    return [f"{case['added_ms'][OURS]:.1f} ms", "" if slope is None else f"{slope:.1f} us"]


def as_text(summary):
    cases = summary["cases"]
    names = [name for name in (OURS, PEER) if any(name in case["ratio"] for case in cases)]
    fixed, growing = ([case for case in cases if ("size" in case) == grows] for grows in (False, True))
    peak = summary["peak_memory_mib"]
    memory = f"{peak} MiB (target {MEMORY_TARGET_MIB} {_verdict(peak < MEMORY_TARGET_MIB)})"
    return "\n".join(
        [
            "{runtime}, Python {python}, cgroup {cgroup}, {machine}.".format(**summary),
            f"Medians of {summary['rounds']} shuffled rounds on a simulated node.",
            "NVML costs nothing, but a slow one takes 100 ms for each of the node's GPUs to start.",
            "An unpackaged installation has no kept driver and no service.",
            "",
            *_table(fixed, names, ["Target"], _target_cells),
            *_table(growing, names, [f"Added by {OURS}", "For each further item"], _growth_cells),
            f"{MEMORY_CASE.title}: {memory}",
        ]
    )


def _verdict(met):
    return "met" if met else "MISSED"
