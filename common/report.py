from pathlib import Path


def write_report(folders: list[Path], target: Path) -> None:
    pass
