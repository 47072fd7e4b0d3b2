"""Names of classes that may not be what the user meant to write."""

import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence

from dndfnet.data.finding.layouts.scan import a_few

_UNDECODED = re.compile("[\udc80-\udcff]")  # how Python keeps such bytes of a file's name


def notes_on_spelling(classes: Sequence[str], where: str) -> Iterator[str]:
    if undecoded := [name for name in classes if _UNDECODED.search(name)]:
        yield (
            f"The locale's encoding, {sys.getfilesystemencoding()}, cannot read the names of "
            f"{a_few(undecoded)} in {where}, so no list or run from elsewhere will match those "
            "classes. Name them in UTF-8, and set LC_ALL=C.UTF-8."
        )
    spellings = defaultdict(list)
    for name in classes:
        words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold())
        spellings[" ".join(words) or name].append(repr(name))
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        yield (
            f"Classes of {where} differ only in case, spacing or punctuation: {a_few(alike)}. "
            "They were taken for separate classes. If they are one, spell them alike."
        )
