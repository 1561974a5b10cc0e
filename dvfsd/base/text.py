"""Keeping other people's text harmless in logs and terminals."""


def printable(text: str) -> str:
    """Escape line breaks and control characters, so that text cannot forge a line or move the cursor."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
