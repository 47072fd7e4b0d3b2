"""Which weights a run would begin with now: another run's, a file's, or a pretrained model's."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from dndfnet.config.run import Config
from dndfnet.inference.saved_run import SavedRun, is_weights_file
from dndfnet.inference.sources import short_hash
from dndfnet.models.weights_file import file_digest

_SUFFIXES_OF_WEIGHTS = {".safetensors", ".bin", ".pth", ".pt", ".tar"}


def parent_of(config: Config) -> SavedRun | None:
    """The run that its first weights came from, as it is now. None if that is gone."""
    path = config.init_from or config.backbone.init_from
    if not path or Path(path).resolve() == Path(config.run_dir).resolve():
        return None
    return SavedRun.glance(path)


def start_of(config: Config) -> str:
    """A digest of those weights. It is empty if they are random, or are not to be found."""
    backbone = config.backbone
    if backbone.init_from and is_weights_file(Path(backbone.init_from)):
        return _digest_of(Path(backbone.init_from))
    if config.init_from or backbone.init_from:
        parent = parent_of(config)
        return parent.checkpoint.digest if parent else ""
    if backbone.pretrained and (files := _pretrained_files(backbone.source)):
        return short_hash([*map(_digest_of, files)], length=16)
    return ""


def _pretrained_files(name: str) -> Sequence[Path]:
    """Those of a local-dir: model, or what timm has fetched already. Nothing is downloaded."""
    source, _, place = name.partition(":")
    if source == "local-dir":
        files = sorted(Path(place).glob("*"))
        return [file for file in files if file.suffix in _SUFFIXES_OF_WEIGHTS and file.is_file()]

    # These are slow to import.
    from huggingface_hub import try_to_load_from_cache
    from timm.models import get_pretrained_cfg

    with suppress(RuntimeError, ValueError):  # building the model names such a mistake
        if not place and (pretrained := get_pretrained_cfg(name)):
            place = pretrained.hf_hub_id or ""
        repository, _, revision = place.partition("@")
        if repository:
            file = try_to_load_from_cache(
                repository, "model.safetensors", revision=revision or None
            )
            return [Path(file)] if isinstance(file, str) else []
    return []


def _digest_of(file: Path) -> str:
    status = file.stat()
    return _digest_while_unchanged(file, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache  # a sweep asks for each of its runs
def _digest_while_unchanged(file: Path, _stamp: tuple[int, ...]) -> str:
    return file_digest(file)
