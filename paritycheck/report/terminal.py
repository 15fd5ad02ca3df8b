"""The terminal report. Its first ten lines have the verdict, the first cause, its place and its fix."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace

from paritycheck.report.details import Section, sections
from paritycheck.report.summary import FIX, Topic, gap_line, headline, items, qualifiers, reasons
from paritycheck.report.tables import table_lines
from paritycheck.report.text import printable
from paritycheck.result import Result

WIDTH = 80
HEIGHT = 24
TO_ACT_ON = 10
TABLE_ROWS = 8
FINDINGS_SHOWN = 8
REASONS_ON_TOP = 2
NARROWEST_NAME = 16
# Wrapping one endless word takes quadratic time.
MAX_TEXT = 4000

# SGR codes.
_BOLD = "1"
_VERDICTS = {"parity": "1;32", "equivalent": "1;32", "mismatch": "1;31", "inconclusive": "1;33"}


def render(result: Result, width: int = WIDTH, colour: bool = False) -> str:
    def paint(text: str, code: str = _BOLD) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if colour else text

    word, why = result.verdict.upper(), reasons(result)
    top, indent = [f"{word}  {headline(result)}"], " " * (len(word) + 2)
    if len(top[0]) > width:
        counts, bracket, rows = top[0].partition(" (")
        # The counts of rows stay together.
        top = _wrap(counts, width, rest=indent)
        joined = top[-1] + bracket + rows
        top = [*top[:-1], joined] if len(joined) <= width else [*top, *_wrap(bracket[1:] + rows, width, indent)]
    top[0] = paint(word, _VERDICTS[result.verdict]) + top[0][len(word) :]
    # A finding says more than the reason that led to it.
    on_top = 0 if result.verdict == "mismatch" and result.standing else REASONS_ON_TOP
    lines = [*top, *(line for text in (*qualifiers(result), *why[:on_top]) for line in _wrap(text, width))]
    causes = items(result)
    shown = [item for index, item in enumerate(causes) if index < FINDINGS_SHOWN or not item.title[0].isdigit()]
    for item in shown:
        lines += ["", *map(paint, _wrap(item.title, width, rest="   "))]
        lines += _item_body(_fix_within(item, TO_ACT_ON - len(lines), width) if item is shown[0] else item, width)
    if len(shown) < len(causes):
        lines += ["", f"... and {len(causes) - len(shown)} more findings; --html and --json have all."]
    if gap := gap_line(result):
        lines += ["", *_wrap(gap, width)]
    for section in (Section("Further reasons", why[on_top:]), *sections(result, TABLE_ROWS)):
        if body := list(_section_body(section, width)):
            lines += ["", paint(section.title), *body]
    if len(lines) >= HEIGHT:
        # By now the top has scrolled away.
        repeated = causes and (result.verdict == "mismatch" or causes[0].lines == result.warnings)
        first = _wrap(causes[0].title, width, rest="   ") if repeated else []
        lines += ["", *top, *first]
    return "\n".join(lines) + "\n"


def _wrap(text: str, width: int, first: str = "", rest: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(width, first, rest, break_on_hyphens=False)
    return wrapper.wrap(printable(text[:MAX_TEXT]) + "..." * (len(text) > MAX_TEXT)) or [""]


def _fix_within(item: Topic, room: int, width: int) -> Topic:
    """The fix changes places with the summary before it, where a long summary would push it out of the room."""
    at = next((index for index, text in enumerate(item.lines) if text.startswith(FIX)), 0)
    if not at or len(list(_item_body(Topic("", item.lines[:at]), width))) < room:
        return item
    return replace(item, lines=(*item.lines[: at - 1], item.lines[at], item.lines[at - 1], *item.lines[at + 1 :]))


def _item_body(item: Topic, width: int) -> Iterator[str]:
    for text in item.lines:
        yield from _wrap(text, width, "   ", "     ")
    if item.command:
        yield f"     {printable(item.command)}"


def _section_body(section: Section, width: int) -> Iterator[str]:
    for text in section.lines:
        yield from _wrap(text, width, "  ", "    ")
    if section.table:
        yield from _table(section.table, width)
    yield from (f"    {printable(line)}" for line in section.code)


def _table(table: Sequence[Sequence[str]], width: int) -> Iterator[str]:
    """A name too long for its column gets a line of its own, where it stays whole and can be copied."""
    header, *rows = table
    figures = max(map(len, table_lines(header[1:], (row[1:] for row in rows))))
    room = max(width - figures - 4, NARROWEST_NAME)
    fitted = [row if len(printable(row[0])) <= room else ("", *row[1:]) for row in rows]
    for row, kept, line in zip(table, (header, *fitted), table_lines(header, fitted), strict=True):
        if row[0] != kept[0]:
            yield from _wrap(row[0], width, "  ", "    ")
        yield from [f"  {line}"] if len(line) + 2 <= width else _wrap(line, width, "  ", "    ")
