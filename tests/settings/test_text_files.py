"""Configs and tables of volumes, as people save them, and the limits on both."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from ffnflow.errors import UserError
from ffnflow.report.tables import as_csv
from ffnflow.settings.config import parse_config
from ffnflow.settings.yaml_files import read_yaml
from ffnflow.training.records import read_shard

TABLE = """\
name,role,image,labels,box,ignore_ids,stddev
007,train,é m.h5:raw,é m.h5:ids,"0:30,:,:",9223372036854775809 3,1e-3
b,test,é m.h5:raw,é m.h5:ids,,,
"""
CONFIG = """\
volumes:
  - {name: "007", role: train, image: "é m.h5:raw", labels: "é m.h5:ids", box: "0:30,:,:",
     ignore_ids: [9223372036854775809, 3], stddev: 1e-3}
  - {name: b, role: test, image: "é m.h5:raw", labels: "é m.h5:ids"}
runs: {a: {}}
"""


def semicolons(text):
    return text.replace(",", ";").replace('"0:30;:;:"', "0:30,:,:")


def load(folder, text):
    (folder / "config.yaml").write_bytes(text.encode())
    return parse_config(read_yaml(folder / "config.yaml"))


def load_table(folder, text, encoding="utf-8"):
    (folder / "volumes.csv").write_bytes(text.encode(encoding))
    return load(folder, f"volumes: {folder}/volumes.csv\nruns: {{a: {{}}}}")


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        semicolons(TABLE),
        TABLE.replace("stddev", "stddev,Notes").replace("1e-3", "1e-3,done in May"),
        "sep=;\n" + semicolons(TABLE).replace("\n", ";;\n"),
        semicolons(TABLE).replace(";", "\t"),
        'Our 3" blocks, 2026,,\n\n' + TABLE.replace("\n", "\n,,,,,,\n\n"),
        TABLE.replace("name,role", '"Name", ROLE ').replace("ignore_ids", "Ignore IDs"),
        TABLE.replace("007,train,", " 007 , Train, ").replace(",,,", ""),
    ],
)
def test_a_table_equals_rows(tmp_path, text):
    assert load_table(tmp_path, text) == load(tmp_path, CONFIG)
    assert load(tmp_path, "\ufeff" + CONFIG.replace("\n", " \r\n")).volumes[0].name == "007"


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (TABLE, "cp1252", "as UTF-8"),
        (TABLE.replace('"', ""), "utf-8", "line 2.*Quote cells that hold ','"),
        (TABLE.replace("role", "kind"), "utf-8", "headings name, role and image"),
        (TABLE.replace("stddev", "Box"), "utf-8", "two columns headed 'box'"),
        (TABLE.replace("stddev", ""), "utf-8", "'1e-3' has no heading"),
        (TABLE.replace("9223372036854775809 3", "9.22337E+18"), "utf-8", "a spreadsheet"),
        (semicolons(TABLE).replace("1e-3", "0,001"), "utf-8", "stddev: found '0,001'"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, text, encoding, message):
    with pytest.raises(UserError, match=message):
        load_table(tmp_path, text, encoding)


ALIASES = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONFIG + "runs: {b: {}}", "line 6 repeats the key 'runs'"),
        (CONFIG.replace('"007"', "010"), 'line 2 has 010.*quotes: "010"'),
        (CONFIG.replace('"007"', "2026-03-01"), "line 2 has 2026-03-01"),
        (CONFIG.replace("name: b, ", ""), r"volumes\[1\].name: this key is required"),
        ("#" * 9_000_000, "9,000,000 bytes"),
        ("a: " + "[" * 5000, "more than 32 levels"),
        (f"a0: &a0 [1]\n{ALIASES}", "more than 1,000,000 values"),
        ("a: &a [*a]", "with its aliases"),
        (CONFIG.replace("a: {}", "a: {model: {fov: 3333}}"), "fov: .*at most 4,096 on a side"),
        (CONFIG.replace("a: {}", "a: {batch_size: 100000}"), "batch_size: .*65536"),
        (CONFIG + "coordinates: {max_per_class: 100000000000}", "max_per_class: .*10000000000"),
        (CONFIG + "evaluation: {patches: 10000000}", "patches: .*1000000"),
    ],
    ids=lambda value: value[-20:],
)
def test_configs_that_are_ambiguous_or_past_a_limit_are_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text)


def test_a_record_that_is_too_long_for_a_coordinate_is_refused(tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "images"), "GZIP") as writer:
        writer.write(bytes(70_000))
    with pytest.raises(UserError, match="a record of 70,000 bytes"):
        read_shard(tmp_path / "images")


def test_cells_that_look_like_formulas_stay_text():
    table = pd.DataFrame({"text": ["=1+1", "@a", "b", None], "number": [-1, 2, np.nan, 3]})
    assert as_csv(table).split() == ["text,number", "'=1+1,-1.0", "'@a,2.0", "b,", ",3.0"]
