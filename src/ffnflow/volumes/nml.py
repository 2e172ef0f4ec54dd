"""The XML that KNOSSOS and webKnossos keep skeletons in, as a file or inside an archive."""

import zipfile
import zlib
from pathlib import Path
from xml.etree import ElementTree

from ffnflow.errors import UserError

KNOSSOS_FILE = "annotation.xml"
MOST_BYTES = 256 << 20  # two million nodes; parsed, they take ten times as much


def parse_nml(file: Path) -> ElementTree.Element:
    try:
        text = _unzipped(file) if file.suffix.lower() == ".zip" else _plain(file)
        return ElementTree.fromstring(text)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"{file} is not valid NML: {error}.") from None


def is_from_knossos(root: ElementTree.Element) -> bool:
    return root.find("parameters/createdin") is not None


def first_voxel(root: ElementTree.Element) -> int:
    """KNOSSOS counts from 1 unless its file says otherwise. webKnossos counts from 0."""
    if root.find("parameters/nodes_0_based") is not None:
        return 0
    if (numbering := root.find("parameters/node_position_numbering")) is not None:
        return int(numbering.attrib["index_origin"])
    return 1 if is_from_knossos(root) else 0


def _plain(file: Path) -> bytes:
    _check_size(file, file.stat().st_size)
    return file.read_bytes()


def _unzipped(file: Path) -> bytes:
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name for name in archive.namelist() if _holds_skeletons(Path(name))]
            if len(names) != 1:
                raise UserError(
                    f"{file} holds {len(names)} files named {KNOSSOS_FILE} or *.nml, and an "
                    "archive of skeletons has one. Unzip it, and give the folder."
                )
            size = archive.getinfo(names[0]).file_size
            _check_size(file, size)
            with archive.open(names[0]) as member:
                return member.read(size)  # no more than it declares
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(f"Cannot unzip {file}: {error}.") from None


def _holds_skeletons(member: Path) -> bool:
    is_hidden = member.name.startswith(".")
    return not is_hidden and (member.name == KNOSSOS_FILE or member.suffix.lower() == ".nml")


def _check_size(file: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise UserError(
            f"{file} holds {size:,} bytes of XML, and the limit is {MOST_BYTES:,}. Save the "
            "skeletons as several files in one folder."
        )
