"""Every format and form that we read, each with a writer of a placed volume."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import h5py
import hdf5plugin
import numpy as np
import tensorstore
import tifffile
import zarr
from cloudvolume import CloudVolume
from PIL import Image

ANY_TYPE = ("u1", "u2", "u4", "u8", "i4", "f4")


@dataclass
class Placed:
    voxels: np.ndarray
    size: np.ndarray  # z,y,x in nm
    start: np.ndarray  # z,y,x in voxels

    @property
    def corner(self):
        return self.start * self.size

    @property
    def centre(self):
        return self.corner + self.size / 2

    @property
    def plain(self):
        return {"resolution": self.size.tolist(), "offset": self.corner.tolist()}

    @property
    def finer(self):
        """The level of a pyramid before this one."""
        factors = np.array([1, 2, 2])
        voxels = self.voxels.repeat(2, axis=1).repeat(2, axis=2)
        return Placed(voxels, self.size / factors, self.start * factors)


class Form(NamedTuple):
    write: Callable  # of a path and a Placed; it returns the reference, unless that is the path
    states: str
    types: tuple[str, ...]


FORMS = {}


def form(states="size and place", types=ANY_TYPE):
    def register(write):
        FORMS[write.__name__] = Form(write, states, types)
        return write

    return register


def xyz(values):
    return np.asarray(values)[::-1].tolist()


def write_hdf5(path, array, name="v", **attributes):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=array).attrs.update(attributes)
    return path


def write_n5(path, array, **attributes):
    """`array` is as NumPy has it, so z comes first."""
    spec = {"driver": "n5", "kvstore": {"driver": "file", "path": str(path)}}
    spec["metadata"] = {"blockSize": [4] * array.ndim, **attributes}
    stored = tensorstore.open(spec, create=True, shape=array.T.shape, dtype=array.dtype).result()
    stored.write(array.T).result()


def describe(group, **attributes):
    (group / "attributes.json").write_text(json.dumps(attributes))


def write_precomputed(path, array, size=(30, 6, 8), start=(0, 0, 0), **options):
    settings = {"compress": False, "chunk_size": (4, 4, 4), "progress": False} | options
    array = np.asfortranarray(array.T)
    CloudVolume.from_numpy(array, f"file://{path}", xyz(size), xyz(start), **settings)


@form()
def hdf5(path, v):
    with h5py.File(path, "w") as file:
        big_endian = v.voxels.astype(v.voxels.dtype.newbyteorder(">"))
        file.create_dataset("v", data=big_endian, **hdf5plugin.Zstd()).attrs.update(v.plain)


@form()
def hdf5_in_micrometres(path, v):
    write_hdf5(path, v.voxels, voxel_size=v.size / 1000, offset=v.corner / 1000, units="µm")


@form()
def hdf5_with_labelled_axes(path, v):
    write_hdf5(path, v.voxels.T, resolution=xyz(v.size), offset=xyz(v.corner))
    with h5py.File(path, "a") as file:
        for axis, label in zip(file["v"].dims, "xyz", strict=True):
            axis.label = label


@form("size")
def hdf5_of_ilastik(path, v):
    tags = json.dumps({"axes": [{"key": key} for key in "txyzc"]})
    size = (v.size / 1000).astype("f4")
    write_hdf5(path, v.voxels.T[None, ..., None], axistags=tags, element_size_um=size)


@form()
def hdf5_link(path, v):
    write_hdf5(path.with_name("target.h5"), v.voxels, **v.plain)
    with h5py.File(path, "w") as file:
        file["v"] = h5py.ExternalLink("target.h5", "v")


@form()
def hdf5_virtual(path, v):
    layout = h5py.VirtualLayout(v.voxels.shape, v.voxels.dtype)
    for z, section in enumerate(v.voxels):
        write_hdf5(path.with_name(f"part{z}.h5"), section)
        layout[z] = h5py.VirtualSource(f"part{z}.h5", "v", section.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("v", layout).attrs.update(v.plain)


@form()
def hdf5_external(path, v):
    v.voxels.tofile(raw := path.with_name("voxels.raw"))
    with h5py.File(path, "w") as file:
        array = file.create_dataset("v", v.voxels.shape, v.voxels.dtype, external=raw)
        array.attrs.update(v.plain)


@form()
def hdf5_channels_first(path, v):
    write_hdf5(path, np.stack([v.voxels[::-1], v.voxels, v.voxels[::-1]]), **v.plain)
    return f"{path}[1]"


@form()
def hdf5_channels_last(path, v):
    write_hdf5(path, np.stack([v.voxels[::-1], v.voxels], axis=-1), **v.plain)
    return f"{path}[1]"


def fragments_and_table(neurons):
    """Each voxel is a fragment of its own. A row holds a fragment and its neuron."""
    fragments = np.arange(neurons.size, dtype="u8").reshape(neurons.shape) + np.uint64(2**62)
    return fragments, np.stack([fragments.ravel(), neurons.ravel()], axis=1)[::-1]


@form(types=("u8",))
def hdf5_of_flyem(path, v):
    fragments, table = fragments_and_table(v.voxels)
    write_hdf5(path, fragments.astype("i8"), "stack", **v.plain)
    write_hdf5(path, table, "transforms")


@form(types=("u8",))
def hdf5_of_paintera(path, v):
    fragments, table = fragments_and_table(v.voxels)
    write_hdf5(path, fragments, "ids/data/s0", **v.plain)
    write_hdf5(path, table.T, "ids/fragment-segment-assignment")
    return f"{path}:ids/data/s0"


@form()
def zarr2(path, v):
    zarr.create_array(path, data=v.voxels, chunks=(4, 4, 4), attributes=v.plain, zarr_format=2)


@form()
def zarr2_nested_without_saying_so(path, v):
    options = {"chunk_key_encoding": {"name": "v2", "separator": "/"}, "zarr_format": 2}
    chunks = (4,) * v.voxels.ndim
    zarr.create_array(path, data=v.voxels, chunks=chunks, attributes=v.plain, **options)
    header = json.loads((path / ".zarray").read_text())
    del header["dimension_separator"]
    (path / ".zarray").write_text(json.dumps(header))


@form()
def zarr2_of_xarray(path, v):
    place = {"resolution": xyz(v.size), "offset": xyz(v.corner), "_ARRAY_DIMENSIONS": list("xyz")}
    zarr.create_array(path, data=v.voxels.T, attributes=place, zarr_format=2)


@form()
def zarr3_sharded(path, v):
    place = {"resolution": xyz(v.size), "offset": xyz(v.corner)}
    options = {"chunks": (4, 4, 4), "shards": (8, 8, 8), "dimension_names": list("xyz")}
    zarr.create_array(path, data=v.voxels.T, attributes=place, **options)


@form()
def zarr3_with_flat_keys(path, v):
    keys = {"name": "default", "separator": "."}
    zarr.create_array(path, data=v.voxels, attributes=v.plain, chunk_key_encoding=keys)


@form()
def zarr_of_funlib(path, v):
    attributes = {"voxel_size": v.size.tolist(), "offset": v.corner.tolist(), "units": [""] * 3}
    attributes["axis_names"] = ["c0^", "d0", "d1", "d2"]
    zarr.create_array(path, data=np.stack([v.voxels[::-1], v.voxels]), attributes=attributes)
    return f"{path}[1]"


def ome_steps(scale, translation):
    return [
        {"type": "scale", "scale": list(scale)},
        {"type": "translation", "translation": list(translation)},
    ]


@form()
def ome_zarr_4_at_its_second_level(path, v):
    group, datasets = zarr.open_group(path, zarr_format=2), []
    for name, level in (("fine", v.finer), ("coarse", v)):
        group.create_array(name, data=level.voxels[None, None])
        steps = ome_steps([1, 1, *level.size / 1000], [0, 0, *level.centre / 1000])
        datasets.append({"path": name, "coordinateTransformations": steps})
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": datasets}]
    return f"{path}[scale=1]"


@form()
def ome_zarr_5_placed_as_a_whole(path, v):
    group = zarr.open_group(path)
    group.create_array("0", data=v.voxels, dimension_names=list("zyx"))
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1]}]}
    axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    steps = ome_steps(v.size, v.centre)
    pyramid = {"axes": axes, "datasets": [level], "coordinateTransformations": steps}
    group.attrs["ome"] = {"version": "0.5", "multiscales": [pyramid]}
    return f"{path}:0"


@form("size")
def ome_zarr_without_translation(path, v):
    group = zarr.open_group(path, zarr_format=2)
    group.create_array("0", data=v.voxels)
    level = {"path": "0", "coordinateTransformations": ome_steps(v.size, v.centre)[:1]}
    axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": [level]}]


@form("nothing")
def ome_zarr_2(path, v):
    zarr.open_group(path, zarr_format=2).attrs["multiscales"] = [{"datasets": [{"path": "0"}]}]
    zarr2_nested_without_saying_so(path / "0", Placed(v.voxels[None, None], v.size, v.start))
    (path / "0/.zattrs").unlink()


@form()
def zarr_of_webknossos(path, v):
    """Its voxels cannot lie before the origin, so the volume is moved."""
    v.start = abs(v.start) % 20
    group, datasets = zarr.open_group(path / "layer"), []
    for name, level in (("1", v.finer), ("2-2-1", v)):
        padded = np.pad(level.voxels, [(before, 5) for before in level.start])
        group.create_array(name, data=padded.T[None])
        scale = {"type": "scale", "scale": [1, *xyz(level.size)]}
        datasets.append({"path": name, "coordinateTransformations": [scale]})
    axes = [{"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "nanometer"} for name in "xyz"]
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets}]}
    bounds = dict(zip(("depth", "height", "width"), v.finer.voxels.shape, strict=True))
    layer = {"name": "layer", "boundingBox": {"topLeft": xyz(v.finer.start), **bounds}}
    (path / "datasource-properties.json").write_text(json.dumps({"dataLayers": [layer]}))
    return f"{path}/layer[scale=1]"


@form()
def n5(path, v):
    write_n5(path, v.voxels, resolution=xyz(v.size), offset=xyz(v.corner))


@form()
def n5_of_openorganelle(path, v):
    for name, level in (("s0", v.finer), ("s1", v)):
        transform = {"axes": list("zyx"), "units": ["nm"] * 3}
        transform |= {"scale": level.size.tolist(), "translate": level.centre.tolist()}
        size = {"dimensions": xyz(level.size), "unit": "nm"}
        write_n5(path / name, level.voxels, transform=transform, pixelResolution=size)
    size = {"dimensions": xyz(v.finer.size), "unit": "nm"}
    describe(path, axes=list("xyz"), scales=[[1, 1, 1], [2, 2, 1]], pixelResolution=size)
    return f"{path}[scale=1]"


@form("size")
def n5_with_a_size_for_each_level(path, v):
    for name, level in (("s0", v.finer), ("s1", v)):
        size = {"dimensions": xyz(level.size), "unit": "nm"}
        write_n5(path / name, level.voxels, pixelResolution=size)
    describe(path, scales=[[1, 1, 1], [2, 2, 1]])
    return f"{path}[scale=1]"


@form("size")
def n5_with_the_full_size_at_each_level(path, v):
    size = {"dimensions": xyz(v.finer.size / 1000), "unit": "um"}
    write_n5(path / "c0/s0", v.finer.voxels, pixelResolution=size)
    write_n5(path / "c0/s1", v.voxels, pixelResolution=size, downsamplingFactors=[2, 2, 1])
    return f"{path}:c0/s1"


@form("size")
def n5_with_a_size_at_the_root_and_no_factors(path, v):
    write_n5(path / "c0/s0", v.finer.voxels)
    write_n5(path / "c0/s1", v.voxels)
    describe(path, pixelResolution={"dimensions": xyz(v.finer.size), "unit": "nm"})
    return f"{path}[scale=1]"


@form()
def n5_of_neuroglancer(path, v):
    write_n5(path / "s0", v.finer.voxels.T)
    write_n5(path / "s1", v.voxels.T)
    factors = [[1, 1, 1], [1, 2, 2]]
    describe(path, axes=list("zyx"), units=["nm"] * 3, downsamplingFactors=factors, **v.finer.plain)
    return f"{path}[scale=1]"


@form("size")
def n5_of_bigdataviewer(path, v):
    path, size = path.with_suffix(".n5"), xyz(v.finer.size / 1000)
    write_n5(path / "setup0/timepoint0/s0", v.finer.voxels)
    write_n5(path / "setup0/timepoint0/s1", v.voxels)
    describe(path, n5="2.0.0")
    describe(path / "setup0", downsamplingFactors=[[1, 1, 1], [2, 2, 1]])
    describe(path / "setup0/timepoint0", multiScale=True, resolution=size)
    voxel = f"<voxelSize><unit>µm</unit><size>{' '.join(map(str, size))}</size></voxelSize>"
    setups = f"<ViewSetups><ViewSetup><id>0</id>{voxel}</ViewSetup></ViewSetups>"
    path.with_suffix(".xml").write_bytes(f"<SpimData>{setups}</SpimData>".encode())
    return f"{path}[scale=1]"


@form(types=("u8",))
def n5_of_paintera(path, v):
    fragments, table = fragments_and_table(v.voxels)
    fragments[0], table = v.voxels[0], table[: -v.voxels[0].size]  # these were never merged
    write_n5(path / "ids/data/s0", fragments)
    write_n5(path / "ids/fragment-segment-assignment", table.T, blockSize=[len(table), 1])
    describe(path, n5="2.0.0")
    describe(path / "ids", painteraData={"type": "label"})
    describe(path / "ids/data", multiScale=True, resolution=xyz(v.size), offset=xyz(v.corner))


@form(types=("u8",))
def n5_of_paintera_before_any_merge(path, v):
    n5(path / "data", v)
    (table := path / "fragment-segment-assignment").mkdir()
    describe(table, dimensions=[0, 2], blockSize=[0, 1], dataType="uint64")
    describe(path, painteraData={"type": "label"})


@form(types=("u1", "u2", "u4", "u8", "f4"))
def precomputed(path, v):
    write_precomputed(path, v.voxels, v.size, v.start, chunk_size=(16, 8, 4))


@form(types=("u4", "u8"))
def precomputed_segmentation(path, v):
    options = {"encoding": "compressed_segmentation", "chunk_size": (16, 16, 16)}
    write_precomputed(path, v.voxels, v.size, v.start, **options)


@form(types=("u1",))
def precomputed_with_its_chunks_elsewhere(path, v):
    precomputed(path.with_name("other"), v)
    info = json.loads((path.with_name("other") / "info").read_text())
    info["scales"][0]["key"] = f"../other/{info['scales'][0]['key']}"
    path.mkdir()
    (path / "info").write_text(json.dumps(info))


def write_imagej(path, array, size, unit, **metadata):
    """With pixels per unit cut to six decimals, as ImageJ does."""
    per_unit = [(int(1e6 / length), 1_000_000) for length in size[:0:-1]]
    if size[0] != 1:
        metadata["spacing"] = size[0]
    metadata |= {"unit": unit, "axes": "ZYX"}
    tifffile.imwrite(path, array, imagej=True, resolution=per_unit, metadata=metadata)
    return path


@form(types=("u1", "u2", "f4"))
def tiff_of_imagej(path, v):
    origin = {f"{axis}origin": -start for axis, start in zip("zyx", v.start, strict=True)}
    return write_imagej(path.with_suffix(".tif"), v.voxels, v.size, "nm", **origin)


@form("size", types=("u1", "u2", "f4"))
def tiff_of_imagej_in_angstroms(path, v):
    return write_imagej(path.with_suffix(".tif"), v.voxels, v.size * 10, r"\u00C5")


@form("nothing", types=("u1", "u2"))
def tiff_of_imagej_with_one_page_as_above_4_gb(path, v):
    tifffile.imwrite(path.with_suffix(".tif"), v.voxels, imagej=True, truncate=True)
    return path.with_suffix(".tif")


def ome_sizes(v):
    return {f"PhysicalSize{axis}": size / 1000 for axis, size in zip("ZYX", v.size, strict=True)}


@form("size", types=("u1", "u2", "u4", "f4"))
def ome_tiff(path, v):
    path = path.with_suffix(".ome.tif")
    tifffile.imwrite(path, v.voxels, compression="lzw", metadata={"axes": "ZYX", **ome_sizes(v)})
    return path


def ome_xml(content):
    return f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">{content}</OME>'


def header_of_sections(v):
    sizes = {f"Size{axis}": n for axis, n in zip("TCZYX", (1, 1, *v.voxels.shape), strict=True)}
    facts = sizes | ome_sizes(v) | {"DimensionOrder": "XYZCT", "Type": v.voxels.dtype.name}
    planes = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID>'
        "</TiffData>"
        for z in range(len(v.voxels))
    )
    attributes = " ".join(f'{key}="{value}"' for key, value in facts.items())
    return ome_xml(f"<Image><Pixels {attributes}>{planes}</Pixels></Image>")


@form("size", types=("u1", "u2"))
def ome_tiff_for_each_section(path, v, header=None):
    path.mkdir()
    for z, section in enumerate(v.voxels):
        description = header or header_of_sections(v)
        tifffile.imwrite(path / f"z{z}.ome.tif", section, description=description, metadata=None)


@form("size", types=("u1", "u2"))
def one_ome_tiff_of_a_set_with_a_companion(path, v):
    pointer = ome_xml('<BinaryOnly MetadataFile="all.companion.ome" UUID="urn:uuid:all"/>')
    ome_tiff_for_each_section(path, v, pointer)
    (path / "all.companion.ome").write_text(header_of_sections(v))
    return path / "z2.ome.tif"


@form("nothing")
def tiff_of_appended_pages(path, v):
    for section in v.voxels:
        tifffile.imwrite(path.with_suffix(".tiff"), section, append=True)
    return path.with_suffix(".tiff")


@form("nothing")
def tiff_without_a_description(path, v):
    options = {"metadata": None, "compression": "zlib", "bigtiff": True, "tile": (16, 16)}
    tifffile.imwrite(path.with_suffix(".btf"), v.voxels, **options)
    return path.with_suffix(".btf")


@form("nothing")
def tiff_with_channels_first(path, v):
    tifffile.imwrite(path.with_suffix(".tif"), np.stack([v.voxels[::-1], v.voxels]))
    return f"{path.with_suffix('.tif')}[1]"


@form("nothing")
def tiff_sections(path, v):
    path.mkdir()
    for z, section in enumerate(v.voxels):
        tifffile.imwrite(path / f"s{5 * z}_ch0.tif", section)


@form("nothing", types=("u1", "u2"))
def png_sections(path, v):
    path.mkdir()
    for z, section in enumerate(v.voxels):
        Image.fromarray(section).save(path / f"z{z + 7}.png")


@form("nothing", types=("u1",))
def png_sections_of_grey_colours(path, v):
    png_sections(path, Placed(np.stack([v.voxels] * 3, axis=-1), v.size, v.start))


@form("nothing", types=("u2",))
def png_sections_of_vast(path, v):
    green, blue = np.divmod(v.voxels, 256)
    colours = np.stack([0 * blue, green, blue], axis=-1).astype("u1")
    png_sections(path, Placed(colours, v.size, v.start))
