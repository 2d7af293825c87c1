"""Results: the measures' names, a file to which every process adds its own, and the table."""

import json
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

SECTIONS = ("exactness", "prefill", "decode", "rows", "requests", "rounds", "blocks", "kernels")
LLAMA_CPP = "llama.cpp"
RATE, MILLISECONDS = "tokens/s", "ms"


@dataclass(frozen=True)
class Results:
    """Of one engine, which is a device's kind or llama.cpp."""

    path: Path  # of JSON lines
    engine: str

    def add(self, section, measure, value, unit="", **details):
        result = {"engine": self.engine, "section": section, "measure": measure, "unit": unit}
        with self.path.open("a") as file:
            file.write(json.dumps(result | {"value": value} | details) + "\n")
        print(f"[{self.engine}] {measure}: {_figure(value)} {unit}")

    def note(self, name, text):
        self.add("notes", name, text)

    def prefill(self, context, rate):
        self.add("prefill", f"Prefill of {context:,}", rate, RATE)

    def decode(self, context, rate, sampling="top-p"):
        self.add("decode", f"Decoding after {context:,}, {sampling}", rate, RATE)

    def passes(self, context, seconds_by_rows):
        for rows, seconds in seconds_by_rows.items():
            self.add("rows", f"Pass of {rows} after {context:,}", 1e3 * seconds, MILLISECONDS)
        if {1, 8} <= seconds_by_rows.keys():
            ratio = seconds_by_rows[8] / seconds_by_rows[1]
            self.add("rows", f"8 rows over one after {context:,}", ratio)

    def requests(self, count, rate):
        self.add("requests", f"Requests at once: {count}", rate, RATE)

    @contextmanager
    def attempting(self, what):
        """A failure is a result, and what follows still runs."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.add("failures", what, repr(error)[:300])


def read(path):
    return [*map(json.loads, path.read_text().splitlines())] if path.exists() else []


def table(results, devices):
    """A column for each engine. A ratio is of speeds, so over 1 the first named is faster."""
    first, rows = devices[0], {}
    for section in SECTIONS[:-1]:
        for result in (result for result in results if result["section"] == section):
            rows.setdefault((result["measure"], result["unit"]), {})[result["engine"]] = result
    others = dict.fromkeys(engine for row in rows.values() for engine in row if engine != first)
    lines = [["", "", first]]
    for engine in others:
        lines[0] += [engine, f"{first}/{engine}" if engine == LLAMA_CPP else f"{engine}/{first}"]
    for (measure, unit), row in rows.items():
        values = {engine: result["value"] for engine, result in row.items()}
        lines.append([measure, unit, _figure(values.get(first))])
        for engine in others:
            pair = [values.get(engine), values.get(first)]
            if (engine == LLAMA_CPP) != (unit == MILLISECONDS):
                pair.reverse()
            compares = all(pair) and unit in (RATE, MILLISECONDS)
            ratio = f"{pair[0] / pair[1]:.2f}x" if compares else ""
            lines[-1] += [_figure(values.get(engine)), ratio]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = [
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
        for line in lines
    ]
    for section, lead in (("notes", ""), ("failures", "FAILED ")):
        chosen = (result for result in results if result["section"] == section)
        text += [f"{lead}{r['engine']}, {r['measure']}: {_figure(r['value'])}" for r in chosen]
    return "\n".join(text)


def _figure(value):
    if isinstance(value, float):
        return f"{value:,.{0 if value >= 100 else 2}f}"
    return "" if value is None else str(value)
