"""Small helpers for words: users' text made safe to show, and counts."""


def printable(text: str) -> str:
    """Spell out control characters, which could drive a terminal, start a line of their own or break XML."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
