"""Generated passages inside a hand-written Markdown page."""

from collections.abc import Iterable
from pathlib import Path

from dndfnet.errors import UserError
from dndfnet.files import write_text

_BEGIN = "<!-- written by"
END = "<!-- end of what it writes -->"


def mark(author: str) -> str:
    return f"{_BEGIN} {author} -->"


def write_passage(page: Path, author: str, lines: Iterable[str]) -> None:
    """Replace what stands between this author's marks, or add it at the end."""
    before, begun, rest = (page.read_text() if page.exists() else "").partition(mark(author))
    former, ended, after = rest.partition(END)
    if begun and (not ended or _BEGIN in former):
        raise UserError(f"In {page}, the passage after {begun} has no end. Put {END} there.")
    write_text(page, before + "\n".join([mark(author), *lines, END]) + (after or "\n"))
