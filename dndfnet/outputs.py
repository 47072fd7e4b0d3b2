"""What users ask for by name: dndfnet replaces or removes only what it wrote itself.

A hidden receipt beside an output lists the checksums of the files that were written for it. A file
that has been edited since is therefore the user's.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from dndfnet import outages
from dndfnet.errors import UserError
from dndfnet.files import checksum, read_bytes, replacing_path, write_bytes


class InTheWay(UserError):
    def __init__(self, path: Path, own: str = "as dndfnet wrote it") -> None:
        super().__init__(
            f"{path} exists and is not {own}, so it stays. Give another place, or overwrite=true."
        )


class Output:
    """One file, or a main file with others in and below its folder."""

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path, self.overwrite = path, overwrite
        self.receipt = path.with_name(f".{path.name}.dndfnet")

    def owns(self, path: Path) -> bool:
        if not (path.is_file() and self.receipt.exists()):
            return False
        listed = read_bytes(self.receipt)
        return self._line(path, "") in listed and self._line(path, checksum(path)) in listed

    def require_free(self, *paths: Path) -> None:
        for path in paths or [self.path]:
            if os.path.lexists(path) and not (self.overwrite or self.owns(path)):
                raise InTheWay(path)

    def adopt(self, paths: Iterable[Path]) -> None:
        self._note({path: checksum(path) for path in paths if path.is_file()})

    def write(self, contents: Mapping[Path, bytes]) -> None:
        """In this order, and none of them if one is in the way."""
        self.require_free(*contents)
        self._note({path: hashlib.sha256(each).hexdigest() for path, each in contents.items()})
        for path, content in contents.items():
            write_bytes(path, content)

    @contextmanager
    def streaming(self) -> Iterator[IO[bytes]]:
        self.require_free()
        with replacing_path(self.path) as partial:
            with partial.open("wb") as file:
                yield file
            self._note({self.path: checksum(partial)})

    def _note(self, checksums: Mapping[Path, str]) -> None:
        """It only grows, and ahead of the files, so a kill or a second writer disowns nothing."""
        lines = [self._line(*each) for each in checksums.items()]

        def append() -> None:
            outages.make_folder(self.receipt.parent)
            with self.receipt.open("a+b") as file:
                file.seek(0)
                listed = file.read()
                file.write(b"".join(line for line in lines if line not in listed))

        outages.writing(append, self.receipt)

    def _line(self, path: Path, digest: str) -> bytes:
        return os.fsencode(f"{digest}  {path.relative_to(self.path.parent)}\n")
