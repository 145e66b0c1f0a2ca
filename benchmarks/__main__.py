"""``python -m benchmarks [suite ...]``: prints a Markdown table, one row as each case finishes."""

import argparse
import pkgutil
import platform
import re
from importlib import import_module
from pathlib import Path

import torch

from benchmarks import suites
from benchmarks.runner import OURS, Report, measure

RESULTS = Path(__file__).with_name("results.md")
COLUMNS = ("Case", "torchkme", "Fastest peer", "Ratio (quartiles)", "Target", "Peak MB, ours / peer", "Other peers")
HEADER = "| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|"


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def multiple(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 3 else f"{ratio:.1f}"


def row(report: Report) -> str:
    case, ratio = report.case, report.ratio
    ours = duration(report.median(OURS))
    if case.floor_seconds:
        ours += f" ({case.floor_seconds() / report.median(OURS):.0%} of the ceiling)"
    peers = [
        f"{name} {duration(report.median(name))}" + " (VALUES DIFFER)" * (name in report.disagreeing)
        for name in report.peers
    ]
    peaks = [report.peak_bytes[name] for name in (OURS, *report.peers[:1])]
    cells = [
        case.name,
        ours,
        "".join(peers[:1]),
        "{}x ({} to {})".format(*map(multiple, (ratio, *report.spread()))) if ratio else "",
        f"{case.target:g}x" + ", missed" * (ratio < case.target) if case.target and ratio else "",
        " / ".join("?" if peak is None else f"{peak / 2**20:.0f}" for peak in peaks),
        ", ".join(peers[1:]),
    ]
    return "| " + " | ".join(cells) + " |"


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    model = models[0] if models else platform.processor()
    return f"{model}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"


def save(tables: dict[str, dict[str, str]], title: str) -> None:
    """Takes rows by suite and case, as :func:`saved` gives them."""
    text = f"# All results\n\n{title}. `python -m benchmarks --save` writes this page.\n"
    for suite, rows in sorted(tables.items()):
        text += "\n".join([f"\n## {suite}\n", HEADER, *rows.values(), ""])
    RESULTS.write_text(text)


def saved() -> dict[str, dict[str, str]]:
    sections = [section.splitlines() for section in RESULTS.read_text().split("\n## ")[1:]]
    return {name: {row.split("|")[1].strip(): row for row in rows[3:]} for name, *rows in sections}


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(description="Times torchkme beside its peers.")
    parser.add_argument("suites", nargs="*", default=names, help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--only", default="", help="a regular expression that case names must match")
    parser.add_argument("--targets", action="store_true", help="only the cases that have a target")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=2.0, help="time for the rounds of one case")
    parser.add_argument("--ranked", action="store_true", help="print the table again, worst ratio first")
    parser.add_argument("--save", action="store_true", help=f"also write the rows into {RESULTS.name}")
    options = parser.parse_args()

    title, reports, tables = f"{hardware(options.device)}; torch {torch.__version__}", [], saved()
    print(f"{title}\n\n{HEADER}", flush=True)
    for suite in options.suites:
        cases = list(import_module(f"benchmarks.suites.{suite}").cases(options.device))
        for case in cases:
            if re.search(options.only, case.name) and (case.target or not options.targets):
                torch.manual_seed(0)
                torch.compiler.reset()
                reports.append(measure(case, options.device, options.seconds))
                print(line := row(reports[-1]), flush=True)
                if options.save:
                    rows = tables.get(suite, {}) | {case.name: line}
                    tables[suite] = {own.name: rows[own.name] for own in cases if own.name in rows}
                    save(tables, title)
    if options.ranked:
        print(f"\n{HEADER}", *map(row, sorted(reports, key=lambda report: report.ratio or 1e9)), sep="\n")
    if any(report.disagreeing for report in reports):
        raise SystemExit("Some peers' values differ from ours.")


if __name__ == "__main__":
    main()
