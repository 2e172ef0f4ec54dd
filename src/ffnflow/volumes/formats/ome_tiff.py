"""The XML header of an OME-TIFF. It may describe a whole set of files, and lie in another one."""

from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from ffnflow.errors import UserError
from ffnflow.volumes.formats.stored import nanometres


@dataclass(frozen=True)
class OmeHeader:
    resolution: list[float] | None  # z,y,x in nm
    sections: int
    files: list[Path]  # in the order of their sections; none, if it names none
    companions: tuple[Path, ...]  # the file that holds it, if that is another


def read_ome_header(xml: str, path: Path) -> OmeHeader:
    root, companions = _parse(xml, path), []
    if (pointer := root.find("{*}BinaryOnly")) is not None:
        companions.append(path.parent / pointer.attrib["MetadataFile"])
        root = _parse(_xml_in(companions[0], path), companions[0])
    images = root.findall("{*}Image/{*}Pixels")
    if not images:
        raise UserError(f"The OME header of {path} describes no image.")
    pixels = next((one for one in images if path in _files(one, path.parent)), images[0])
    lengths = [float(pixels.get(f"PhysicalSize{axis}", 0)) for axis in "ZYX"]
    units = [pixels.get(f"PhysicalSize{axis}Unit", "µm") for axis in "ZYX"]
    resolution = nanometres(lengths, units, "zyx") if all(lengths) else None
    sections = int(pixels.attrib["SizeZ"])
    if sections == 1:  # they are often taken for times
        sections = int(pixels.get("SizeT", 1))
    return OmeHeader(resolution, sections, _files(pixels, path.parent), tuple(companions))


def _parse(xml: str | bytes, path: Path) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(xml)
    except ElementTree.ParseError as error:
        raise UserError(f"The OME header of {path} is damaged: {error}") from None


def _xml_in(companion: Path, path: Path) -> str | bytes:
    import tifffile

    if not companion.is_file():
        raise UserError(f"{path} keeps its header in {companion}, which is missing. Copy that too.")
    if companion.suffix.lower() in (".ome", ".xml"):
        return companion.read_bytes()
    with tifffile.TiffFile(companion) as file:
        return file.ome_metadata or ""


def _files(pixels: ElementTree.Element, folder: Path) -> list[Path]:
    def position(data: ElementTree.Element) -> list[int]:
        return [int(data.get(f"First{axis}", 0)) for axis in "TZC"]

    in_order = sorted(pixels.findall("{*}TiffData"), key=position)
    names = [uuid.get("FileName") for data in in_order for uuid in data.findall("{*}UUID")]
    return [folder / name for name in dict.fromkeys(names) if name]
