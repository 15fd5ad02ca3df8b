"""The terminal report: the verdict with its reason, each finding with its place and its fix, and what was covered."""

import textwrap
from collections.abc import Iterator, Sequence

from paritycheck.report.details import Section, sections
from paritycheck.report.summary import (
    FIX,
    Topic,
    coverage_line,
    gap_line,
    headline,
    items,
    next_step,
    origin_lines,
    qualifiers,
    reasons,
)
from paritycheck.report.tables import table_lines
from paritycheck.report.text import printable
from paritycheck.result import PASSES, Result
from paritycheck.words import counted

WIDTH = 80
# The most lines of a report with one finding, and of a pass. Each further finding may take as many again.
HEIGHT, HEIGHT_OF_A_PASS = 24, 10
TABLE_ROWS = 8
FINDINGS_SHOWN = 8
NARROWEST_NAME = 16
# Wrapping one endless word takes quadratic time.
MAX_TEXT = 4000

# SGR codes.
_BOLD = "1"
_VERDICTS = {"parity": "1;32", "equivalent": "1;32", "mismatch": "1;31", "inconclusive": "1;33"}


def render(result: Result, width: int = WIDTH, colour: bool = False, verbose: bool = False) -> str:
    def paint(text: str, code: str = _BOLD) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if colour else text

    word = result.verdict.upper()
    top = _wrap(f"{word}  {headline(result)}", width, rest="  ", most=None if verbose else 6)
    top[0] = paint(word, _VERDICTS[result.verdict]) + top[0][len(word) :]
    ending = ["", *_wrap(step[0], width), f"  {printable(step[1])}"] if (step := next_step(result)) else []
    if verbose:
        body = [*_texts([*origin_lines(result), *qualifiers(result), *reasons(result)], width)]
        for item in items(result):
            body += ["", *map(paint, _title(item, width)), *_body(item, width, [*item.lines, *item.evidence])]
        body += ["", *_texts([coverage_line(result), gap_line(result)], width)]
        for section in sections(result, TABLE_ROWS):
            body += ["", paint(section.title), *_section_body(section, width)]
        return "\n".join([*top, *body, *ending]) + "\n"
    covered = [*_texts([coverage_line(result)], width)]
    if result.verdict in PASSES:
        body = _fitted(_of_a_pass(result, width), HEIGHT_OF_A_PASS - len(top) - len(covered))
        return "\n".join([*top, *body, *covered]) + "\n"
    causes = [item for item in items(result) if item.fails]
    # A finding says more than the reason that led to it.
    why = () if causes and result.verdict == "mismatch" else reasons(result)
    blocks = []
    for item in causes[:FINDINGS_SHOWN]:
        blocks.append(["", *map(paint, _title(item, width)), *_body(item, width, item.lines, most=5)])
    if causes[FINDINGS_SHOWN:]:
        blocks.append(["", f"... and {counted(len(causes) - FINDINGS_SHOWN, 'more finding')}; --verbose has all."])
    tail = [*[""] * bool(covered), *covered, *ending]
    room = HEIGHT - len(top) - len(tail) - sum(map(len, blocks[:1]))
    remarks = _fitted([_wrap(text, width, most=4) for text in (*qualifiers(result), *why)], room)
    return "\n".join([*top, *remarks, *(line for block in blocks for line in block), *tail]) + "\n"


def _of_a_pass(result: Result, width: int) -> list[list[str]]:
    """What was let pass comes first, since every report must show it."""
    warnings = [f"Warning, {warning}" for warning in result.warnings]
    accepted = [item.title for item in items(result) if not item.fails and item.title[0].isdigit()]
    return [_wrap(text, width, rest="  ", most=7) for text in (*qualifiers(result), *warnings, *accepted)]


def _fitted(paragraphs: Sequence[list[str]], room: int) -> list[str]:
    """As many whole paragraphs as there is room for, and a line that counts the rest."""
    if sum(map(len, paragraphs)) <= room:
        return [line for paragraph in paragraphs for line in paragraph]
    lines: list[str] = []
    for done, paragraph in enumerate(paragraphs):
        if len(lines) + len(paragraph) >= room:
            return [*lines, f"... and {counted(len(paragraphs) - done, 'more remark')}; --verbose has all."][
                : max(room, 0)
            ]
        lines += paragraph
    return lines


def _wrap(text: str, width: int, first: str = "", rest: str = "", most: int | None = None) -> list[str]:
    wrapper = textwrap.TextWrapper(width, first, rest, break_on_hyphens=False, max_lines=most, placeholder=" ...")
    return wrapper.wrap(printable(text[:MAX_TEXT]) + "..." * (len(text) > MAX_TEXT)) or [""]


def _texts(texts: Sequence[str | None], width: int) -> Iterator[str]:
    return (line for text in texts if text for line in _wrap(text, width, rest="  "))


def _title(item: Topic, width: int) -> list[str]:
    return _wrap(item.title, width, rest="   ", most=3)


def _body(item: Topic, width: int, texts: Sequence[str], most: int | None = None) -> Iterator[str]:
    """A fix is never cut short."""
    for text in texts:
        yield from _wrap(text, width, "   ", "     ", None if text.startswith(FIX) else most)
    if item.command and (most is None or item.needs_command):
        yield from _wrap(item.command_title, width, "   ", "     ")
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
