"""Text for people. What came from a user stays text."""


def printable(text: str) -> str:
    """Text whose control characters cannot move a terminal's cursor."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "1 episode" and "2 episodes"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
