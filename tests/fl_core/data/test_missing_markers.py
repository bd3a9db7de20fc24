"""A party's own missing-value markers are read as blanks are."""

import numpy as np
import polars as pl
import pytest

from fedchain.inference.inputs import read_labelled, read_unlabelled
from fl_core.data.reading import read_raw
from tests.support.errors import raises_code
from tests.support.own_data import infer_table_task, make_patients

COLUMNS = ("cholesterol", "ward")
BLANK = (
    make_patients(300)
    .drop("weight_change")
    .with_columns(pl.when(pl.int_range(pl.len()) % 3 > 0).then(name) for name in COLUMNS)
)


def fill_blanks(cell):
    return BLANK.with_columns(pl.col(name).cast(pl.String).fill_null(cell) for name in COLUMNS)


@pytest.fixture(scope="module")
def blank_path(tmp_path_factory):
    BLANK.write_csv(path := tmp_path_factory.mktemp("markers") / "blank.csv")
    return path


@pytest.fixture(scope="module")
def task(blank_path):
    return infer_table_task(blank_path, label="ill")


@pytest.mark.parametrize("missing", [-9, -9.0, "-9", ["n.k.", " -9.00"]])
@pytest.mark.parametrize("cell", ["-9", "-9.0", "-9.0000", " -9"])
def test_a_numeric_marker_matches_every_spelling(task, blank_path, tmp_path, missing, cell):
    digest, expected = task.compute_digest(), read_raw(blank_path, task).x
    (table := fill_blanks(cell)).write_csv(path := tmp_path / "site.csv")
    np.testing.assert_array_equal(read_raw(path, task, missing).x, expected)
    np.testing.assert_array_equal(read_labelled(table, task, missing).x, expected)
    np.testing.assert_array_equal(read_unlabelled(path, task, missing)[0], expected)
    assert task.compute_digest() == digest


@pytest.mark.parametrize("cell", ["-9", "-9.0000", "Not asked"])
def test_the_sponsors_marker_enters_the_schema_and_no_statistic(task, tmp_path, cell):
    fill_blanks(cell).write_csv(path := tmp_path / "sample.csv")
    schema = infer_table_task(path, label="ill", missing=[cell]).data
    assert schema.table == task.data.table
    assert schema.missing == (*task.data.missing, cell.lower())


def test_a_marked_label_is_missing(task, tmp_path):
    BLANK.with_columns(ill=-9).write_csv(path := tmp_path / "site.csv")
    with raises_code("label-missing"):
        read_raw(path, task, -9)


def test_a_sponsors_marker_that_equals_a_class_is_named_as_the_cause(tmp_path):
    BLANK.with_columns(ill=pl.int_range(pl.len()) % 2).write_csv(path := tmp_path / "sample.csv")
    with raises_code("label-missing", "`missing=`"):
        infer_table_task(path, label="ill", missing=[0])


@pytest.mark.parametrize("missing", [True, [None], {"age": -9}, [[-9]]])
def test_an_invalid_marker_is_rejected(task, blank_path, missing):
    with raises_code("invalid-missing-marker"):
        read_raw(blank_path, task, missing)


def test_markers_are_rejected_unless_the_task_reads_a_table(tmp_path):
    x = np.random.default_rng(0).random((200, 8))
    np.savez(path := tmp_path / "a.npz", x=x, y=np.arange(200) % 2)
    with raises_code("conflicting-options", "`missing=`"):
        read_raw(path, infer_table_task(path), -9)
    with raises_code("conflicting-options", "`missing=`"):
        infer_table_task(path, missing=[-9])
