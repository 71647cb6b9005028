"""Reports for the terminal. Names from a database are printed as plain text, never as control codes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from shlex import quote
from statistics import geometric_mean
from typing import TYPE_CHECKING, Any

from ..core.checks import Check
from ..core.records import to_text
from ..lookup.ladder import NEIGHBOURS
from .amounts import duration, many
from .labels import labels_of
from .results import JobReport, Result, Saving, TokenTime

if TYPE_CHECKING:  # it imports NumPy
    from ..sharing.narrowing import Loss

NOTABLE = 1.03  # one run may differ from the next by so much
SAVINGS_SHOWN = 20


def plain(value: object) -> str:
    if (text := str(value)).isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(line: str = "") -> None:
    print(plain(line))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int, tail: bool = False
) -> None:
    """The first `text_columns` are aligned left and the numbers right. A `tail` column is text of any length."""
    cells = [[*map(plain, row)] for row in (columns, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    left = {*range(text_columns), *[len(columns) - 1] * tail}
    for row in cells:
        print("  ".join(c.ljust(widths[i]) if i in left else c.rjust(widths[i]) for i, c in enumerate(row)).rstrip())


def micros(time_us: float | None) -> str:
    return "-" if time_us is None else f"{time_us:,.{2 if time_us < 100 else 1 if time_us < 1000 else 0}f}"


def times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else "-"


def candidate(backend: str | None, config: Mapping[str, Any] | None) -> str:
    return f"{backend} {to_text(config or {})}".rstrip() if backend else "none"


def print_results(results: Sequence[Result]) -> None:
    for (op, gpu), group in groupby(results, key=lambda result: (result.op, result.gpu)):
        rows = list(group)
        say(f"{op} on {gpu}")
        print_table(
            ["shape", "winner", "time µs", "default µs", "vendor µs", "gain", "config"],
            map(_result_row, rows, labels_of([row.shape for row in rows])),
            2,
            tail=True,
        )
        notes = []
        if gains := [row.gain for row in rows if row.gain]:
            notes.append(f"Gain over the default: {geometric_mean(gains):.2f}x (geomean).")
            if gains[1:] and geometric_mean(gains) < NOTABLE and max(gains) < NOTABLE**3:
                notes.append("That is no gain to speak of.")
        if failed := sum(row.failed for row in rows):
            notes.append(f"Failed candidates: {failed}; `tunedb explain` gives the reasons.")
        notes += import_notes(rows) + _check_notes(rows)
        if partial := sum(row.backend is not None and row.checked and not row.exhaustive for row in rows):
            notes.append(f"Not every candidate was tried for {partial} of these, marked *.")
        say(" ".join(notes))


def import_notes(results: Iterable[Result]) -> list[str]:
    origins = Counter(result.origin for result in results if result.origin)
    return [f"Imported from {origin}, and unchecked: {count}." for origin, count in origins.items()]


def _check_notes(results: Sequence[Result]) -> list[str]:
    doubts = Counter((r.check, r.doubts) for r in results if r.doubts and not r.origin)
    notes = [
        f"{'Unchecked' if check == 'unchecked' else 'In doubt'} for {n}: {why}." for (check, why), n in doubts.items()
    ]
    costs = [r.time_us / r.rejected_us for r in results if r.time_us and r.rejected_us]
    if costs := [cost for cost in costs if cost > NOTABLE]:
        notes.append(
            f"For {len(costs)}, the check rejected a config that is up to {max(costs):.2f}x as fast. "
            "If it is right after all, tune with --tolerance, --ignore or --no-check."
        )
    return notes


def _result_row(result: Result, label: str) -> list[str]:
    numbers = *map(micros, (result.time_us, result.default_us, result.vendor_us)), times(result.gain)
    mark = " *" if result.backend and result.checked and not result.exhaustive else ""
    return [label + mark, result.backend or "none", *numbers, to_text(result.config or {})]


def print_job(report: JobReport) -> None:
    def place(result: Result) -> tuple[object, ...]:
        return result.gpu, result.op, [str(value).rjust(20) for value in reversed(result.shape.values())]

    print_results(sorted(report.results, key=place))
    _print_savings(report.gains)
    _print_tokens(report.tokens)
    if unreached := report.problems - len(report.results):
        say(f"The budget did not reach {unreached} of the {report.problems} problems.")
    say(f"Tried {report.timed} of {report.candidates} candidates in {report.seconds:.1f} s. Database: {report.db}")


def _print_savings(savings: Sequence[Saving]) -> None:
    def ms(seconds: float | None) -> str:
        return "-" if seconds is None else f"{seconds * 1e3:,.2f}"

    def row(s: Saving) -> list[object]:
        served, time_s = f"{s.backend}, {s.match}", s.calls * s.time_us / 1e6
        return [f"{s.op} {to_text(s.shape)}", served, f"{s.calls:,.0f}", *map(ms, (time_s, s.expected_s, s.found_s))]

    for gpu, group in groupby(savings, key=lambda saving: saving.gpu):
        rows = [*group]
        say(f"The largest expected gains over what is served now on {gpu}, for the workload's calls")
        columns = ["problem", "served now", "calls", "time ms", "expected gain ms", "found ms"]
        print_table(columns, map(row, rows[:SAVINGS_SHOWN]), 2)
        total = f"Of about {ms(sum(s.calls * s.time_us for s in rows) / 1e6)} ms in all"
        total += f", {ms(sum(s.expected_s for s in rows))} ms were expected to go"
        if found := [s.found_s for s in rows if s.found_s is not None]:
            total += f", and {ms(sum(found))} ms were found"
        say(f"{total}.")


def print_losses(losses: Sequence["Loss"]) -> None:
    def row(loss: "Loss") -> list[object]:
        counts, ratios = (loss.problems, loss.winners, loss.configs), (loss.geomean, loss.worst)
        return [f"{loss.op} {to_text(loss.traits)}", loss.gpu, *counts, *(f"{r - 1:.1%}" for r in ratios), loss.dropped]

    print_table(["op", "GPU", "problems", "winners", "kept", "loss, geomean", "worst", "dropped"], map(row, losses), 2)


def print_estimate(report: JobReport) -> None:
    say(f"On {report.gpu}, into {report.db}")
    say(f"problems: {report.problems}")
    say(f"candidates: {report.candidates} legal, {report.timed} to time")
    say(f"binaries to compile: {report.compiled}")
    say(f"estimate: about {duration(report.seconds)}")
    _print_savings(report.gains)
    _print_tokens(report.tokens)


def _print_tokens(tokens: Sequence[TokenTime]) -> None:
    for token in tokens:
        say(
            f"At batch {token.batch}, a token's kernels should take {token.tuned_us / 1e3:.2f} ms with the plug-in, "
            f"and {token.stock_us / 1e3:.2f} without: {token.stock_us / token.tuned_us:.2f}x."
        )


def _predicted(gain: Mapping[str, float]) -> str:
    return "predicted at {expected:.2f}x the vendor's speed, and likely from {low:.2f}x to {high:.2f}x".format(**gain)


def print_explanation(found: Mapping[str, Any]) -> None:
    say(f"{found['op']} {to_text(found['shape'])} on {found['gpu']}")
    say(f"  choice: {candidate(found['backend'], found['config'])}")
    say(f"  match:  {found['match']}")
    say(f"  stale:  {', '.join(found['stale']) or 'no'}")
    if found["origin"]:
        say(f"  origin: imported from {found['origin']}, and unchecked")
    elif found["measured"]:
        say(f"  check:  {Check(found['check'], found['doubts'] or '')}")
    if found["time_us"] is not None:
        say(f"  time:   {micros(found['time_us'])} µs")
    if gain := found["gain"]:
        say(f"  gain:   {_predicted(gain)}")
    elif found["match"] == "nearest" and (rival := next((r for r in found["runners_up"] if r["gain"]), None)):
        say(f"  gain:   none. The vendor is kept, since its best rival may lose: {_predicted(rival['gain'])}")
    if runners_up := found["runners_up"]:
        say()
        rows = [[candidate(r["backend"], r["config"]), r["match"], micros(r["time_us"])] for r in runners_up]
        print_table(["runner-up", "match", "time µs"], rows, 2)
    if measured := found["measured"]:
        say()
        rows = [[to_text(m["shape"]), *(micros(m[t]) for t in ("time_us", "best_us", "default_us"))] for m in measured]
        print_table(["measured", "choice µs", "best µs", "default µs"], rows[:NEIGHBOURS], 1)
        if farther := rows[NEIGHBOURS:]:
            say(f"And {len(farther)} that are farther away, which --json lists.")
    for source in {(m["db"], m["run"]["uid"]): m for m in measured}.values():
        say()
        say(f"From {source['db']}")
        for part in ("target", "run"):
            say(
                f"  {part}: "
                + ", ".join(f"{name} {value}" for name, value in source[part].items() if value is not None)
            )
    if failures := [failure for m in measured for failure in m["failures"]]:
        say()
        say(
            "Failures: "
            + ", ".join(f"{count} {kind}" for kind, count in Counter(f["failure"] for f in failures).items())
        )
        for failure in failures[:5]:
            took = f" ({micros(failure['time_us'])} µs)" if failure["time_us"] else ""
            say(f"  {candidate(failure['backend'], failure['config'])}{took}: {failure['reason']}")


def print_evaluations(reports: Sequence[Mapping[str, Any]]) -> None:
    for report in reports:
        say(f"{report['op']} on {report['gpu']}: regret over {many(report['problems'], 'problem')}")
        if sampled := report["sampled_from"]:
            say(f"They are a sample of its {sampled:,}, and the rest may hold worse. --all predicts every one.")
        if not report["problems"]:
            say("It takes two tuned problems with the same traits to predict one from the other.")
            continue
        ways = {way: report[way] for way in ("interpolated", "nearest_winner", "default") if report[way]}
        rows = [[way.replace("_", " "), *(f"{value:.3f}" for value in found.values())] for way, found in ways.items()]
        print_table(["choice", "geomean", "p95", "worst"], rows, 1)
        if gain := report["gain"]:
            say("Interpolated, against the vendor: {geomean:.3f}x (geomean), and {worst:.3f}x at worst.".format(**gain))
        if report["tune_next"]:
            say("Most worth tuning next:")
        for shape in report["tune_next"]:
            say(f"  --shape {quote(to_text(shape))}")
