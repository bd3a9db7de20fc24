import numpy as np
import polars as pl
import pytest

from fl_core.data.reading import read_diagnosed, read_samples
from fl_node.preflight import require_plausible_data
from tests.support.errors import raises_code
from tests.support.own_data import infer_table_task

RNG = np.random.default_rng(0)
HOUSES = pl.DataFrame(
    {
        "area": RNG.gamma(6, 15, 2000),
        "turnover": RNG.lognormal(10, 1.6, 2000),
        "gain": RNG.normal(0, 50, 2000),
        "listed": (RNG.random(2000) < 0.01).astype(int),
        "latitude": RNG.uniform(47, 55, 2000),
        "y": np.arange(2000) % 2,
    }
)


@pytest.fixture(scope="module")
def load_table(tmp_path_factory):
    HOUSES.write_parquet(path := tmp_path_factory.mktemp("units") / "houses.parquet")
    task = infer_table_task(path, label="y")

    def load_table(table):
        table.write_parquet(path)
        raw, diagnostics = read_diagnosed(path, task)
        require_plausible_data(diagnostics)
        return len(raw)

    return load_table


@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("area", 10.76),
        ("area", 0.01),
        ("area", 1000),
        ("gain", 100),
        ("turnover", 100),
        ("turnover", 0.001),
    ],
)
def test_a_column_in_another_unit_stops_a_client(load_table, name, factor):
    table = HOUSES.with_columns(pl.col(name) * factor)
    with raises_code("data-unit-mismatch", f"your data, {name} "):
        load_table(table)


@pytest.mark.parametrize("name", HOUSES.columns)
def test_a_client_may_hold_any_fifth_of_a_column(load_table, name):
    for band in HOUSES.sort(name).iter_slices(400):
        assert load_table(band) == 400


def test_a_column_of_mostly_zeros_is_in_no_other_unit(load_table):
    is_measured = pl.int_range(pl.len()) % 3 == 0
    assert load_table(HOUSES.with_columns(pl.col("area") * is_measured)) == 2000


def test_a_client_may_hold_only_a_flags_rare_value(load_table):
    assert load_table(HOUSES.with_columns(listed=1)) == 2000


@pytest.mark.parametrize("factor", [255, 1 / 255])
def test_arrays_on_another_scale_stop_a_client(tmp_path, factor):
    x, y = np.random.default_rng(0).random((200, 8)), np.arange(200) % 2
    np.savez(path := tmp_path / "a.npz", x=x, y=y)
    task = infer_table_task(path)
    require_plausible_data(read_diagnosed(path, task)[1])
    np.savez(path, x=factor * x, y=y)
    with raises_code("data-unit-mismatch", "your data, x "):
        require_plausible_data(read_diagnosed(path, task)[1])


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_each_channel_of_a_series_has_its_own_unit(tmp_path, axes):
    noise = np.random.default_rng(0).normal(size=(200, 3, 50))
    x = noise * [[500], [0.02], [1]] + [[1e5], [0], [20]]
    np.savez(path := tmp_path / "a.npz", x=x.transpose(axes), y=np.arange(200) % 2)
    task = infer_table_task(path)
    require_plausible_data(read_diagnosed(path, task)[1])
    assert read_samples(path, task).x.numpy() == pytest.approx(noise, abs=0.1)
