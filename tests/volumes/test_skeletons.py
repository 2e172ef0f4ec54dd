import json
import zipfile

import numpy as np
import pytest
from support import ffnflow, write_volume

from ffnflow.errors import UserError
from ffnflow.evaluation.score import score_skeletons
from ffnflow.geometry import Box
from ffnflow.metrics import objects
from ffnflow.metrics.overlaps import Overlaps, segmentation_scores
from ffnflow.metrics.skeletons import count_edges, skeleton_scores, skeletonise
from ffnflow.settings.volumes import SkeletonSource
from ffnflow.volumes.nml import MOST_BYTES
from ffnflow.volumes.skeletons import Frame, Skeletons, is_skeleton_path, read_skeletons

SIZE = (40, 4, 5)
FRAME = Frame(Box.of_shape((10, 30, 50)), SIZE, None)
# Four edges of 50 nm along x, and two of 80 nm along z.
VOXELS = [(1, 2, x) for x in range(0, 41, 10)] + [(z, 20, 7) for z in (3, 5, 7)]
PARENTS = [-1, 1, 2, 3, 4, -1, 6, 7]
TWO = Skeletons(
    np.array(VOXELS, float),
    np.array([1] * 5 + [2] * 3),
    np.array([(i, parent - 1) for i, parent in enumerate(PARENTS) if parent > 0]),
    np.zeros(8),
)
PERFECT = (200**2 + 160**2) / 360


def swc(scale=SIZE, shift=0):
    lines = [
        f"{i} 0 {x} {y} {z} 1 {parent}"
        for i, ((z, y, x), parent) in enumerate(
            zip(np.multiply(VOXELS, scale) + shift, PARENTS, strict=True), 1
        )
    ]
    return "\n".join(["# traced", *lines, ""])


SCALE, KNOSSOS = '<scale x="5" y="4" z="40"/>', '<createdin version="5.1"/>'


def nml(scale=SCALE, first=0):
    things = ""
    for owner in (1, 2):
        nodes = np.flatnonzero(TWO.owners == owner)
        points = "".join(
            '<node id="{}" z="{}" y="{}" x="{}"/>'.format(i, *np.add(VOXELS[i], first))
            for i in nodes
        )
        edges = "".join(f'<edge source="{i - 1}" target="{i}"/>' for i in nodes[1:])
        things += f'<thing id="{owner}"><nodes>{points}</nodes><edges>{edges}</edges></thing>'
    return f'<things><parameters>{scale}</parameters><thing id="9"/>{things}</things>'


def read(folder, name, text, unit=None, frame=FRAME, box=FRAME.box):
    (folder / name).write_bytes(text.encode())
    return read_skeletons(SkeletonSource(path=str(folder / name), unit=unit), frame, box)


@pytest.mark.parametrize(
    ("segments", "run_length", "edges", "merging"),
    [
        ([5, 5, 5, 5, 5, 9, 9, 9], PERFECT, [6, 0, 0, 0], 0),
        ([5, 5, 6, 6, 6, 9, 9, 9], (50**2 + 100**2 + 160**2) / 360, [5, 1, 0, 0], 0),
        ([5, 5, 5, 5, 5, 5, 5, 5], 0, [0, 0, 6, 0], 1),
        ([5, 5, 5, 9, 9, 9, 9, 0], 100**2 / 360, [2, 1, 2, 1], 1),
        ([0, 0, 0, 0, 0, 0, 0, 0], 0, [0, 0, 0, 6], 0),
    ],
    ids=["perfect", "split", "merged", "mixed", "empty"],
)
def test_run_length_equals_values_worked_out_by_hand(segments, run_length, edges, merging):
    scores = skeleton_scores(count_edges(TWO, np.array(segments, np.uint64), SIZE))
    assert scores["run_length_nm"] == pytest.approx(run_length)
    assert scores["normalised_run_length"] == pytest.approx(run_length / PERFECT)
    assert [scores[f"{kind}_edges"] for kind in ("correct", "split", "merged", "omitted")] == edges
    assert (scores["edge_accuracy"], scores["merging_segments"]) == (edges[0] / 6, merging)


@pytest.mark.parametrize(
    ("name", "text", "unit"),
    [
        ("a.swc", swc(), None),
        ("a.SWC", "\ufeff" + swc().replace("\n", " \r\n\r\n").replace(" 0 ", "\t0\t"), None),
        ("a.swc", swc(np.divide(SIZE, 1000)), "um"),
        ("a.swc", swc(1), "voxel"),
        ("a.swc", swc(shift=np.divide(SIZE, 2)), "nm"),
        ("a.nml", nml(), None),
        ("a.nml", nml(""), None),
        ("a.nml", nml('<scale x="0.005" y="0.004" z="0.04" unit="micrometer"/>'), None),
        ("a.nml", nml('<scale x="1" y="1" z="1"/>'), "voxel"),
        ("a.nml", nml(SCALE + KNOSSOS, first=1), None),
        ("a.nml", nml(KNOSSOS, first=1), None),
        ("a.nml", nml(SCALE + KNOSSOS + "<nodes_0_based/>"), None),
        ("a.nml", nml(SCALE + KNOSSOS + '<node_position_numbering index_origin="0"/>'), None),
        ("annotation.xml", nml(SCALE + KNOSSOS, first=1), None),
        ("a.nml", nml('<scale x="4.998" y="3.998" z="39.98"/>'), None),
    ],
    ids=range(15),
)
def test_each_form_and_unit_gives_the_same_skeletons(tmp_path, name, text, unit):
    found = read(tmp_path, name, text, unit)
    assert found.voxels.tolist() == TWO.voxels.tolist()
    assert found.owners.tolist() == TWO.owners.tolist()
    assert np.sort(found.edges).tolist() == np.sort(TWO.edges).tolist()


def zipped(path, **members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return SkeletonSource(path=str(path))


@pytest.mark.parametrize(("name", "member"), [("a.k.zip", "annotation.xml"), ("a.zip", "a.nml")])
def test_an_archive_is_read_as_it_is(tmp_path, name, member):
    source = zipped(tmp_path / name, **{member: nml(SCALE + KNOSSOS, 1), "mergelist.txt": ""})
    assert is_skeleton_path(tmp_path / name)
    assert read_skeletons(source, FRAME, FRAME.box).voxels.tolist() == TWO.voxels.tolist()


def test_archives_without_skeletons_or_too_large_are_refused(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"holds 0 files named annotation\.xml"):
        read_skeletons(zipped(tmp_path / "a.k.zip", other=""), FRAME, FRAME.box)
    with (tmp_path / "a.nml").open("wb") as file:
        file.truncate(MOST_BYTES + 1)
    with pytest.raises(UserError, match="the limit is"):
        read_skeletons(SkeletonSource(path=str(tmp_path / "a.nml")), FRAME, FRAME.box)
    monkeypatch.setattr("ffnflow.volumes.nml.MOST_BYTES", 100)
    with pytest.raises(UserError, match="the limit is 100"):
        read_skeletons(zipped(tmp_path / "a.k.zip", **{"annotation.xml": nml()}), FRAME, FRAME.box)


def test_a_folder_of_sections_with_other_xml_holds_no_skeletons(tmp_path):
    (tmp_path / "metadata.xml").touch()
    assert not is_skeleton_path(tmp_path)


def test_node_ids_of_18_digits_stay_apart(tmp_path):
    first = 720575940600000000
    text = f"{first} 0 1 2 3 1 -1\n{first + 1} 0 9 2 3 1 {first}"
    assert read(tmp_path, "a.swc", text, "voxel").edges.tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.swc", swc().replace(" 1 -1", " 50 -1")),
        ("a.nml", nml().replace("<node ", '<node radius="50" ')),
        ("a.nml", nml(SCALE + KNOSSOS, 1).replace("<node ", '<node radius="10" ')),
    ],
    ids=["swc", "webknossos", "knossos"],
)
def test_radii_are_in_voxels_along_x(tmp_path, name, text):
    assert read(tmp_path, name, text).radii.max() == pytest.approx(10)


def test_in_a_folder_each_swc_file_is_one_neuron(tmp_path):
    for name in ("a.swc", "b.swc", "notes.txt", "._a.swc"):
        (tmp_path / name).write_text(swc())
    found = read_skeletons(SkeletonSource(path=str(tmp_path)), FRAME, FRAME.box)
    assert found.owners.tolist() == [1] * 8 + [2] * 8


def test_nanometres_count_from_the_images_offset_and_a_box_cuts(tmp_path):
    frame, box = Frame(FRAME.box, SIZE, (400, 400, 400)), Box((1, 0, 15), (10, 30, 50))
    found = read(tmp_path, "a.swc", swc(shift=400), frame=frame, box=box)
    assert found.voxels.tolist() == [[0, 2, 5], [0, 2, 15], [0, 2, 25]]
    assert len(found.edges) == 2


@pytest.mark.parametrize(
    ("name", "text", "unit", "message"),
    [
        ("a.swc", swc(), "voxel", "100% of the nodes.*outside.*`unit: nm`"),
        ("a.swc", swc(), "um", "outside.*`unit: nm`"),
        ("a.swc", swc(1), None, "fills more of it with `unit: voxel`"),
        ("a.swc", swc(np.divide(SIZE, 1000)), None, "fills more of it with `unit: um`"),
        ("a.swc", swc(shift=9000), None, "No unit fits"),
        ("a.swc", "1 0 1,5 2 3 1 -1", None, "Line 1 of .*seven numbers"),
        ("a.swc", "1 0 nan 2 3 1 -1", None, "Line 1 of"),
        ("a.swc", "1 0 1 2 3 1 7", None, "links to the node 7"),
        ("a.swc", swc() + swc(), None, "two nodes with the id 1"),
        ("a.swc", "# nothing", None, "no two linked nodes"),
        ("a.nml", nml()[:-9], None, "not valid NML"),
        ("a.nml", nml().replace(' y="20"', ""), None, "without 'y'"),
        ("a.zip", "", None, "Cannot unzip"),
        ("a.txt", "", None, "is no .swc, .nml, .k.zip"),
        ("a.nml", nml('<scale x="0" y="4" z="40"/>'), None, "must be positive"),
    ],
    ids=range(15),
)
def test_refusals_name_the_cause(tmp_path, name, text, unit, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, text, unit)


def test_the_command_scores_a_segmentation_by_skeletons(tmp_path):
    segments = np.zeros(FRAME.box.shape, np.uint64)
    segments[:3, :10, :15], segments[:3, :10, 15:] = 2**63 + 1, 2**63 + 2
    segments[3:, 10:, :15] = 9
    path = write_volume(tmp_path / "s.h5", SIZE, labels=segments)
    (tmp_path / "a.nml").write_text(nml())
    scores = json.loads(ffnflow("score", tmp_path / "a.nml", path, "--json"))
    assert scores["run_length_nm"] == pytest.approx((50**2 + 100**2 + 160**2) / 360)
    in_blocks = score_skeletons(SkeletonSource(path=str(tmp_path)), str(path), (3, 7, 11))
    assert in_blocks | {"unsegmented": "omit"} == scores


def test_skeletons_of_labels_run_along_each_object_and_inside_it():
    labels = np.zeros((12, 30, 80), np.uint64)
    labels[2:5, 2:11, :], labels[:, 11:20, 30:39] = 2**40, 7
    skeletons = skeletonise(labels, (30, 6, 6))
    at_nodes = labels[tuple(skeletons.voxels.T)]
    scores = skeleton_scores(counts := count_edges(skeletons, at_nodes, (30, 6, 6)))
    assert (scores["edge_accuracy"], scores["normalised_run_length"]) == pytest.approx((1, 1))
    assert counts["skeleton_nm"] == pytest.approx(80 * 6 + 12 * 30, rel=0.15)


def test_recall_by_size():
    truth = np.repeat([1, 2, 3, 4], [10, 999, 1000, 5000])
    segments = np.repeat([8, 0, 5, 6, 7], [1009, 400, 600, 2500, 2500])
    small, large = objects.recall_by_size(objects.count_by_size(Overlaps.of(truth, segments)))
    assert small == {"least_voxels": 1, "objects": 2, "recall": 0.5, "unsegmented": 0}
    assert large == pytest.approx(
        {"least_voxels": 1000, "objects": 2, "recall": 0.5, "unsegmented": 400 / 6000}
    )


@pytest.mark.parametrize("kind", objects.KINDS)
def test_the_mistakes_add_up_to_the_voi(kind):
    rng = np.random.default_rng(0)
    truth, segments = rng.geometric(0.4, (2, 5, 7, 9))
    table = Overlaps.of(truth, segments)
    mistakes = list(objects.worst(table, kind, 99))
    bits = [one.bits / truth.size for one in mistakes]
    assert sum(bits) == pytest.approx(segmentation_scores(table.counts())[f"voi_{kind}"])
    assert bits == sorted(bits, reverse=True)
    pieces = (mistakes[0].objects, mistakes[0].segments)
    assert pieces == (((1, 1), (1, 2)) if kind == "split" else ((1, 2), (1, 1)))


def test_two_pieces_meet_in_the_middle_of_their_contact():
    a, b = np.zeros((2, 5, 7, 9), bool)
    a[:, :, :3], b[2:, :3, 4:] = True, True
    assert objects.meeting_point(a, b, SIZE) == (3, 1, 2)
