"""The Markdown report, for a pull request or a GitHub step summary."""

import re
from collections.abc import Iterator, Sequence

from paritycheck.report.details import Section, sections
from paritycheck.report.summary import (
    coverage_line,
    gap_line,
    headline,
    items,
    next_step,
    origin_lines,
    qualifiers,
    reasons,
)
from paritycheck.report.text import printable
from paritycheck.result import Result

TABLE_ROWS = 25
MAX_HEADLINE = 1000
# GitHub refuses a comment of more than 65,536 characters.
MAX_CHARACTERS = 60_000

# An underscore within a word is inert, and site names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|^[-+#=]|(?<=^\d)[.)]")
# GitHub makes links and mentions of these even when they are escaped, though not inside code.
_LINKED = re.compile(r"(?<!\S)(\S*(?:@|://|www\.|#\d)\S*)")


def render(result: Result) -> str:
    text = ""
    for block in _blocks(result):
        if len(text) + len(block) > MAX_CHARACTERS:
            return text + "The rest is too long for a comment; `--html` and `--json` have it.\n"
        text += block + "\n\n"
    return text[:-1]


def _blocks(result: Result) -> Iterator[str]:
    yield f"## {result.verdict.upper()}: {_text(headline(result)[:MAX_HEADLINE])}"
    yield from map(_text, (*qualifiers(result), *reasons(result)))
    if step := next_step(result):
        yield from (step[0], _fenced([step[1]], "sh"))
    details = sections(result, TABLE_ROWS)
    # Before the findings, so that no length limit can cut them.
    for section in (section for section in details if section.title in ("Waivers", "Tolerances")):
        yield from _section(section)
    for item in items(result):
        yield f"### {_text(item.title)}"
        yield _bullets(item.texts)
        if item.command:
            yield _fenced([item.command], "sh")
    yield from map(_text, filter(None, (coverage_line(result), *origin_lines(result), gap_line(result))))
    for section in (section for section in details if section.title not in ("Waivers", "Tolerances")):
        yield from _section(section)


def _section(section: Section) -> Iterator[str]:
    yield f"### {section.title}"
    if section.lines:
        yield _bullets(section.lines) if len(section.lines) > 1 else _text(section.lines[0])
    if section.table:
        header, *rows = (f"| {' | '.join(map(_text, row))} |" for row in section.table)
        yield "\n".join([header, "|" + "---|" * len(section.table[0]), *rows])
    if section.code:
        yield _fenced(section.code, "toml")


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {_text(line)}" for line in lines)


def _text(text: str) -> str:
    parts = _LINKED.split(printable(text).strip())
    return "".join(_code(part) if index % 2 else _MARKUP.sub(r"\\\g<0>", part) for index, part in enumerate(parts))


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    # A table's cell ends at a bare bar, even inside code.
    return "{0} {1} {0}".format(_ticks(text, 1), text.replace("|", r"\|"))


def _fenced(lines: Sequence[str], language: str) -> str:
    body = "\n".join(map(printable, lines))
    return f"{_ticks(body, 3)}{language}\n{body}\n{_ticks(body, 3)}"
