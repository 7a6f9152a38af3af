"""Labels in map coordinates: shapefiles, GeoPackages and CSV exports of a GIS."""

import sys

import numpy as np
import pytest
import shapely

from psgcnet.data.dataset import read_dataset
from psgcnet.errors import InputError, MissingDependencyError

POINTS = np.array([[10.0, 20.0], [70.0, 30.0]])
MAP_POINTS = POINTS * [0.5, -0.5] + [500_000, 3_750_000]


def write_layer(path, geometries, crs, **options):
    pyogrio = pytest.importorskip("pyogrio")
    labels = [np.array(["oak", "elm"], object)]
    options |= {"crs": crs, "geometry_type": geometries[0].geom_type}
    pyogrio.raw.write(path, shapely.to_wkb(geometries), labels, ["Species"], **options)


def convert_to_crs(crs):
    from rasterio.warp import transform

    return np.transpose(transform("EPSG:32611", crs, *MAP_POINTS.T))


def assert_has_expected_points(directory):
    dataset = read_dataset(directory)
    assert dataset.problems == []
    np.testing.assert_allclose(dataset.samples[0].points, POINTS, atol=1e-3)
    return dataset


@pytest.fixture
def raster_directory(write_raster, tmp_path):
    write_raster("a.tif", np.ones((50, 100, 3), np.uint8))
    return tmp_path


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize("crs", [None, "EPSG:4326", "EPSG:32611"])
@pytest.mark.parametrize("name", ["a.shp", "a.gpkg"])
def test_layer_is_transformed_from_its_crs(raster_directory, name, crs):
    write_layer(raster_directory / name, shapely.points(convert_to_crs(crs or "EPSG:32611")), crs)
    assert assert_has_expected_points(raster_directory).classes == {"oak": 1, "elm": 1}


def test_layers_label_rasters_of_same_name(raster_directory, write_raster):
    write_raster("b.tif", np.full((50, 100, 3), 2, np.uint8))
    crowns = shapely.buffer(shapely.points(MAP_POINTS), 2)
    for layer in "ab":
        write_layer(raster_directory / "trees.gpkg", crowns, "EPSG:32611", layer=layer)
    assert len(assert_has_expected_points(raster_directory).samples) == 2


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:32611"])
def test_csv_in_map_coordinates_is_transformed(raster_directory, write_files, crs):
    rows = [point.wkt for point in shapely.points(convert_to_crs(crs))]
    assert_has_expected_points(write_files({"a.csv": "\n".join(["WKT", *rows])}))


@pytest.mark.parametrize("name", ["a.shp", "a.gpkg"])
@pytest.mark.parametrize("length", [2, -20])
def test_truncated_file_is_rejected(raster_directory, name, length):
    path = raster_directory / name
    write_layer(path, shapely.points(MAP_POINTS), "EPSG:32611")
    content = path.read_bytes()
    path.write_bytes(content[: length if name == "a.shp" else length * 1000])
    with pytest.raises(InputError) as raised:
        read_dataset(raster_directory)
    assert raised.value.path == path


def test_pyogrio_is_required_only_if_vector_files_are_the_labels(write_files, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyogrio", None)
    with pytest.raises(MissingDependencyError, match="geo"):
        read_dataset(write_files({"a.png": (100, 50), "plots.shp": b""}))
    assert_has_expected_points(write_files({"a.csv": "x,y\n10,20\n70,30"}))
