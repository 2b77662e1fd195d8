"""Text for people. What came from a user stays text."""


def printable(text: str) -> str:
    """Text whose control characters cannot move a terminal's cursor."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "1 episode" and "2 episodes"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def shortened(text: str, most: int) -> str:
    """The first so many characters of a text, and three dots if it has more."""
    return text if len(text) <= most else f"{text[:most]}..."


def some_of(entries: list[str], most: int) -> list[str]:
    """The first so many entries, and then how many are left out, as in "and 3 more"."""
    return entries if len(entries) <= most else [*entries[:most], f"and {len(entries) - most} more"]
