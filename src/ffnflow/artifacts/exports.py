"""How an export is known for one of ours. Its content follows another tool's format."""

from pathlib import Path

from ffnflow.artifacts.documents import read_json, write_json
from ffnflow.artifacts.groups import Format, check_replaceable

_STAMP = ".ffnflow.json"


class _Export(Format):
    def mark(self, folder: Path, made_from: str) -> None:
        names = sorted(child.name for child in folder.iterdir())
        write_json(folder / _STAMP, self.kind, {"made_from": made_from, "names": names})

    def made_from(self, path: Path) -> str | None:
        if not (path / _STAMP).is_file():
            return None
        stamp = read_json(path / _STAMP, self.kind)
        is_untouched = {child.name for child in path.glob("[!.]*")} <= set(stamp["names"])
        return stamp["made_from"] if is_untouched else None

    def check_output(self, path: Path, *inputs: Path) -> None:
        check_replaceable(path, self.made_from(path) is not None, "an export", inputs)


EXPORT = _Export("export", ())
