"""Redraw docs/benchmarks.md and its charts from docs/benchmarks.jsonl: `python -m tools.figures`."""

import argparse

from tunedb.report.tables import print_table

from . import data, page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="draw nothing, but print these sections in full")
    options, tables = parser.parse_args(), data.read()
    known = sorted({table.section for table in tables})
    if unknown := set(options.sections) - set(known):
        parser.error(f"there are no figures of {', '.join(sorted(unknown))}; there are of: {', '.join(known)}")
    if not options.sections:
        page.redraw()
    for table in tables:
        if table.section in options.sections:
            print(f"\n{table.command}: {table.machine}, {table.software}, at {table.commit}")
            print_table(table.columns, table.rows, table.text_columns)


if __name__ == "__main__":
    main()
