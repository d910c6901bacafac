"""The medians of measure.py's lines, as a Markdown table and a chart.

python report.py RUNS.jsonl CHART.svg
"""

import json
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple


class Goal(NamedTuple):
    """The most CPU and memory that gpupipe should use in a workload, as ratios to the peer's."""

    title: str
    peer: str
    cpu: float
    memory: float


GOALS = {
    "w1": Goal("relabel", "vmagent", 0.25, 1),
    "w2": Goal("aggregate", "vmagent", 0.25, 1),
    "w3": Goal("limit series", "vmagent", 0.25, 1),
    "w5": Goal("OTLP to remote write", "vmagent", 0.3, 1),
    "w6": Goal("scrape one node", "vmagent", 0.5, 0.75),
    "w4": Goal("OTLP/HTTP", "otelcol", 0.15, 0.6),
    "w4-grpc": Goal("OTLP/gRPC", "otelcol", 0.15, 0.6),
    "w4-gzip": Goal("OTLP with gzip", "otelcol", 0.35, 0.6),
}
PEERS = {"vmagent": "vmagent", "otelcol": "Collector"}


class Result(NamedTuple):
    """The median of one measurement for the peer and for gpupipe, and the goal for their ratio."""

    peer: float
    gpupipe: float
    goal: float

    @property
    def ratio(self) -> float:
        return self.gpupipe / self.peer


# The CPU result and the memory result of each workload, by workload name.
Results = dict[str, tuple[Result, Result]]


def results(lines: list[str]) -> Results:
    runs = [json.loads(line) for line in lines]

    def result(name: str, key: str, goal: float) -> Result:
        cases = f"{GOALS[name].peer}:{name}", f"gpupipe:{name}"
        peer, gpupipe = (median(run[key] for run in runs if run["case"] == case) for case in cases)
        return Result(peer, gpupipe, goal)

    return {
        name: (
            result(name, "cpu_s_per_million", goal.cpu),
            result(name, "peak_rss_mib", goal.memory),
        )
        for name, goal in GOALS.items()
    }


def table(found: Results) -> str:
    def cells(result: Result, digits: int) -> str:
        ratio = f"{result.ratio:.2f}" if result.ratio <= result.goal else f"**{result.ratio:.2f}**"
        return f"{result.peer:.{digits}f} | {result.gpupipe:.{digits}f} | {ratio} | {result.goal:g}"

    head = "| Workload | Peer | CPU: peer | gpupipe | Ratio | Goal | MiB: peer | gpupipe | Ratio | Goal |"
    rows = [
        f"| `{name}`: {GOALS[name].title} | {PEERS[GOALS[name].peer]} | {cells(cpu, 2)} | {cells(mib, 0)} |"
        for name, (cpu, mib) in found.items()
    ]
    return "\n".join([head, "|---" * 10 + "|", *rows])


def chart(found: Results) -> str:
    """Draws an SVG chart: each ratio is a bar over the peer's grey bar, with a tick at the goal."""
    row, unit, lefts = 28, 170, (250, 520)
    height = 70 + row * len(found)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 840 {height}" font-family="sans-serif" font-size="13">',
        f'<rect width="840" height="{height}" fill="white"/>',
        f'<text x="{lefts[0]}" y="22" font-weight="bold">CPU, as a ratio to the peer</text>',
        f'<text x="{lefts[1]}" y="22" font-weight="bold">Peak memory</text>',
        f'<text x="{lefts[0]}" y="{height - 12}" fill="#555">Grey is the peer. The tick is the goal; orange misses it.</text>',
    ]
    for nth, (name, both) in enumerate(found.items()):
        y, goal = 36 + row * nth, GOALS[name]
        parts.append(f'<text x="10" y="{y + 14}">{goal.title}, against {PEERS[goal.peer]}</text>')
        for x, result in zip(lefts, both):
            width = round(unit * result.ratio)
            colour = "#1769aa" if result.ratio <= result.goal else "#d9730d"
            parts += [
                f'<rect x="{x}" y="{y}" width="{unit}" height="18" fill="#e3e3e3"/>',
                f'<rect x="{x}" y="{y}" width="{width}" height="18" fill="{colour}"/>',
                f'<rect x="{x + round(unit * result.goal) - 1}" y="{y - 3}" width="2" height="24"/>',
                f'<text x="{x + max(unit, width) + 8}" y="{y + 14}">{result.ratio:.2f}</text>',
            ]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    found = results(Path(sys.argv[1]).read_text().splitlines())
    Path(sys.argv[2]).write_text(chart(found))
    print(table(found))


if __name__ == "__main__":
    main()
