"""Generated passages inside a hand-written Markdown page."""

from collections.abc import Iterable
from pathlib import Path

from dndfnet.files import write_text

END = "<!-- end of what it writes -->"


def mark(author: str) -> str:
    return f"<!-- written by {author} -->"


def write_passage(page: Path, author: str, lines: Iterable[str]) -> None:
    """Replace what stands between this author's marks, or add it at the end."""
    before, _, rest = (page.read_text() if page.exists() else "").partition(mark(author))
    passage = "\n".join([mark(author), *lines, END])
    write_text(page, before + passage + (rest.partition(END)[2] or "\n"))
