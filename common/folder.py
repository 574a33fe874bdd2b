"""A run's output folder: its lock, its run.json, and moving earlier files aside so that none is overwritten."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from common.errors import InputError
from common.logs import say

FORMAT_VERSION = 1
LOGS = ("metrics.jsonl", "samples.jsonl")
OWN_FILES = ("run.json", *LOGS, "report.html", "checkpoints", "tensorboard")


@contextmanager
def writing(what: str) -> Iterator[None]:
    """torch and safetensors do not report a full disk as an OSError."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError | RuntimeError) and type(error).__name__ != "SafetensorError":
            raise
        cause = str(error).split("\n")[0][:200]
        raise InputError(
            f"Cannot write {what}: {cause}. Check the free space and permissions. Earlier checkpoints are intact."
        ) from error


def lock(folder: Path) -> FileLock:
    """The system releases the lock when the process ends, however it ends."""
    with writing(f"--output_dir {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            (held := FileLock(folder / ".lock")).acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"Another run is writing to {folder}. Wait for it, or give another --output_dir."
            ) from None
    return held


def read_record(folder: Path, name: str = "run.json") -> dict[str, Any]:
    """Empty if the folder has no such record of ours."""
    try:
        record = json.loads((folder / name).read_text("utf-8"))
    except (OSError, ValueError):
        return {}
    if not isinstance(record, dict) or "format_version" not in record:
        return {}
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} has format_version {record['format_version']}, from a newer release. Upgrade.")
    return record


def write_record(folder: Path, record: dict[str, Any], name: str = "run.json") -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1)
    (folder / f".{name}.partial").write_text(text + "\n", "utf-8")
    os.replace(folder / f".{name}.partial", folder / name)


def set_aside(folder: Path, names: Iterable[str]) -> Path | None:
    """Move those of `names` that exist to a new previous/N."""
    present = [name for name in dict.fromkeys(names) if (folder / name).exists()]
    if not present:
        return None
    target = next(path for n in count(1) if not (path := folder / "previous" / str(n)).exists())
    for name in present:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(target / name)
    say(f"moved earlier files in {folder} to {target}")
    return target
