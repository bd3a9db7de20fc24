"""Diagnostics name how a party's data differs from the sponsor's, and are silent otherwise."""

import itertools

import numpy as np
import polars as pl
import pytest
from PIL import Image

from fedchain.simulation.experiment import Experiment
from fl_core.data.reading import read_diagnosed
from tests.support.own_data import infer_table_task, make_patients

PATIENTS = make_patients(600)


@pytest.fixture(scope="module")
def sample_path(tmp_path_factory):
    PATIENTS.write_csv(path := tmp_path_factory.mktemp("sponsor") / "sample.csv")
    return path


@pytest.fixture(scope="module")
def task(sample_path):
    return infer_table_task(sample_path, label="ill")


@pytest.fixture
def diagnose(task, tmp_path):
    def diagnose(table):
        table.write_csv(path := tmp_path / "site.csv")
        return {diagnostic.code: diagnostic for diagnostic in read_diagnosed(path, task)[1]}

    return diagnose


def replace_rows(name, value, every):
    return pl.when(pl.int_range(pl.len()) % every == 0).then(value).otherwise(name).alias(name)


@pytest.mark.parametrize("row_count", [1, 16, 40, 300, 3000])
def test_data_like_the_sponsors_has_no_diagnostic(diagnose, row_count):
    for seed in range(1, 6):
        assert diagnose(make_patients(row_count, seed)) == {}


def test_empty_and_constant_columns_are_warnings(diagnose):
    found = diagnose(PATIENTS.with_columns(pressure=None, ward=None, cholesterol=0))
    assert found.keys() == {"empty-column", "constant-column"}
    assert "pressure, ward is missing" in found["empty-column"].message
    assert "cholesterol is always 0" in found["constant-column"].message
    assert not any(diagnostic.is_error for diagnostic in found.values())
    found = diagnose(PATIENTS.with_columns(ward=pl.lit("East")))
    assert "ward is always 'East'" in found["constant-column"].message


def test_an_unknown_category_is_named_in_the_clients_spelling(diagnose, task):
    table = task.data.table
    hash_key, buckets = table.hashes["ward"].hash_key, table.categories["ward"]
    names = (f"Ost{number}" for number in itertools.count())
    unknown = next(name for name in names if hash_key(name.lower()) not in buckets)
    colliding = next(name for name in names if hash_key(name.lower()) == hash_key("north"))
    for name in (unknown, colliding):
        found = diagnose(PATIENTS.with_columns(pl.col("ward").replace("East", name)))
        assert list(found) == ["unknown-categories"]
        assert repr(name) in found["unknown-categories"].message
    assert "'North'" in found["unknown-categories"].message
    assert diagnose(PATIENTS.with_columns(replace_rows("ward", pl.lit(unknown), 30))) == {}


@pytest.mark.parametrize("marker", [-9, -99, -999, 9999])
@pytest.mark.parametrize("every", [1, 10])
def test_an_undeclared_marker_is_named_with_its_columns(diagnose, marker, every):
    columns = [replace_rows(name, marker, every) for name in ("cholesterol", "pressure")]
    found = diagnose(PATIENTS.with_columns(columns))
    assert list(found) == ["undeclared-missing-marker"]
    diagnostic = found["undeclared-missing-marker"]
    assert diagnostic.message.startswith(f"{marker} seems to stand for a missing value")
    assert "in cholesterol, pressure" in diagnostic.message
    assert f"`missing={marker}`" in diagnostic.message
    assert diagnostic.is_error == (every == 1)


def test_a_marker_hides_no_unit_mismatch_in_another_column(diagnose):
    found = diagnose(PATIENTS.with_columns(cholesterol=-9, pressure=pl.col("pressure") * 1000))
    assert found["data-unit-mismatch"].message.startswith("pressure seems")
    assert "in cholesterol (" in found["undeclared-missing-marker"].message


def test_a_value_within_the_columns_range_is_no_marker(diagnose):
    assert diagnose(PATIENTS.with_columns(pl.col("weight_change").clip(-9, 9))) == {}


def test_a_simulation_logs_the_diagnostics_of_each_site(sample_path, tmp_path, caplog):
    paths = [tmp_path / f"site{number}.csv" for number in range(3)]
    make_patients(100, 1).write_csv(paths[0])
    make_patients(100, 2).with_columns(pressure=None).write_csv(paths[1])
    make_patients(100, 3).with_columns(cholesterol=-9).write_csv(paths[2])
    options = {"dataset": sample_path, "label": "ill", "client_data": paths}
    Experiment.from_options(options).load_splits()
    assert "site0.csv" not in caplog.text
    assert "site1.csv: nearly every value of pressure is missing" in caplog.text
    assert "site2.csv: -9 seems to stand for a missing value in cholesterol" in caplog.text
    Experiment.from_options(options | {"missing": -9}).load_splits()
    assert "site2.csv: nearly every value of cholesterol is missing" in caplog.text


def write_images(directory, max_value):
    rng = np.random.default_rng(0)
    for number in range(40):
        (class_directory := directory / str(number % 2)).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, max_value + 1, (16, 16), np.uint16)
        Image.fromarray(pixels).save(class_directory / f"{number}.png")
    return directory


def test_12_bit_pixels_in_16_bit_files_are_named(tmp_path):
    task = infer_table_task(sample := write_images(tmp_path / "sponsor", 2**16 - 1))
    assert read_diagnosed(sample, task)[1] == []
    (diagnostic,) = read_diagnosed(write_images(tmp_path / "site", 2**12 - 1), task)[1]
    assert "from 0 to 15 of 255" in diagnostic.message
    assert "at most 12 bits (multiply them by 16)" in diagnostic.message


def test_arrays_of_another_range_are_named(tmp_path):
    x, y = np.random.default_rng(0).random((200, 8)), np.arange(200) % 2
    np.savez(path := tmp_path / "a.npz", x=x, y=y)
    task = infer_table_task(path)
    np.savez(path, x=x / 16, y=y)
    (diagnostic,) = read_diagnosed(path, task)[1]
    assert (diagnostic.code, diagnostic.is_error) == ("value-range", False)
