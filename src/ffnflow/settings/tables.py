"""A table of volumes, as a spreadsheet saves it or a person types it."""

import io
import re
from collections import Counter
from pathlib import Path

from ffnflow.settings.limits import check_file_size

_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A")
# Any other unknown column is an error, because it may be a misspelt key.
_REMARKS = re.compile("(note|remark|comment|description)s?")
_NEEDED = {"name", "role", "image"}


def _heading(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip('"').strip().lower())


def _header(lines: list[str], path: Path) -> tuple[int, str]:
    """The line of the headings, and its separator. A title may stand above it."""
    for number, line in enumerate(lines):
        for separator in "\t,;|":
            if set(map(_heading, line.split(separator))) >= _NEEDED:
                return number, separator
    raise ValueError(
        f"{path} has no row with the headings name, role and image, between tabs, commas or "
        "semicolons. Save it as UTF-8 CSV or TSV"
    )


def read_rows(path: Path) -> list[dict[str, str]]:
    import pandas as pd  # takes half a second, which configs without a table are spared

    try:
        check_file_size(path)
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read the table {path} as UTF-8 CSV or TSV: {error}") from None
    lines = ["" if line.startswith("# ") else line for line in lines]  # comments
    start, separator = _header(lines, path)
    options = {"header": None, "dtype": str, "na_filter": False, "skipinitialspace": True}
    try:
        text = io.StringIO("\n".join(lines))
        table = pd.read_csv(text, sep=separator, skiprows=start, **options)  # type: ignore[call-overload]
    except pd.errors.ParserError as error:
        cause = str(error).rpartition(": ")[2].strip()
        raise ValueError(f"{path}: {cause}. Quote cells that hold {separator!r}") from None
    first, *rows = ([cell.strip() for cell in row] for row in table.to_numpy())
    headings = list(map(_heading, first))
    if twice := [name for name, count in Counter(filter(None, headings)).items() if count > 1]:
        raise ValueError(f"{path} has two columns headed {twice[0]!r}; keep one")
    kept = [(column, key) for column, key in enumerate(headings) if not _REMARKS.fullmatch(key)]
    cells = ({key: row[column] for column, key in kept if row[column]} for row in rows)
    return [_checked(row, path) for row in cells if row]


def _checked(row: dict[str, str], path: Path) -> dict[str, str]:
    if "" in row:
        raise ValueError(f"{path}: the cell {row['']!r} has no heading; give it one, or remove it")
    if errors := [cell for cell in row.values() if _SPREADSHEET_ERROR.fullmatch(cell)]:
        raise ValueError(f"{path} has a cell {errors[0]}, which is a spreadsheet's error; mend it")
    if re.search(r"\d[eE]\+\d|^\d{1,3}(,\d{3})+$", row.get("ignore_ids", "")):
        raise ValueError(
            f"{path}: ignore_ids is {row['ignore_ids']!r}, which a spreadsheet has formatted. "
            "Make the column text, and write whole ids with spaces between them"
        )
    return row | {"role": row["role"].lower()} if "role" in row else row
