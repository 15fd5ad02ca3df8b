"""Users' text, made safe to show."""


def printable(text: str) -> str:
    """Spell out control characters, which could drive a terminal, start a line of their own or break XML."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
