import numpy as np
import pytest
import shapely

from psgcnet.count.regions import Regions
from psgcnet.errors import InputError, MissingFileError
from psgcnet.inference.result import Result
from psgcnet.media.images import open_image

IMAGE = open_image(np.zeros((45, 77, 3), np.uint8))
DENSITY = np.random.default_rng(0).random((6, 10), np.float32)
RESULT = Result(DENSITY[None], (8, 8), (0, 0, 77, 45))
UTM_MEMBER = {"properties": {"name": "EPSG:32611"}}


def create_ring(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def create_feature(ring, **members):
    return {"geometry": {"type": "Polygon", "coordinates": [ring]}, **members}


@pytest.fixture
def read_regions(write_files):
    def read(content):
        return Regions.read(write_files({"regions.geojson": content}) / "regions.geojson")

    return read


def test_features_are_named_and_merged_by_name(read_regions):
    cells = [create_ring(8 * column, 0, 8 * column + 8, 8) for column in range(6)]
    cell_with_altitude = [[x, y, 100] for x, y in cells[5]]
    features = [
        create_feature(cells[0], properties={"Name": "a", "label": "ignored"}),
        create_feature(cells[1], properties={"label": "a"}),
        create_feature(cells[2], properties=None, id=0),
        {"geometry": {"type": "MultiPolygon", "coordinates": [[cells[3]], [cells[4]]]}},
        create_feature(cell_with_altitude, properties={"ID": "b"}),
    ]
    assert read_regions({"features": features}).compute_counts(RESULT, IMAGE) == {
        "a": {"count": pytest.approx(DENSITY[0, :2].sum())},
        "0": {"count": pytest.approx(DENSITY[0, 2])},
        "region 4": {"count": pytest.approx(DENSITY[0, 3:5].sum())},
        "b": {"count": pytest.approx(DENSITY[0, 5])},
    }


@pytest.mark.parametrize("system", ["pixels", "projected", "declared", "degrees"])
def test_coordinate_system_is_declared_or_inferred(read_regions, write_raster, system):
    from rasterio.warp import transform

    raster = open_image(write_raster("a.tif", np.ones((45, 77, 3), np.uint8)))
    vertices = np.array(create_ring(8, 8, 48, 40), float)
    if system != "pixels":
        vertices = vertices * [0.5, -0.5] + [500000, 3750000]
    if system == "degrees":
        vertices = np.transpose(transform("EPSG:32611", "EPSG:4326", *vertices.T))
    content = {"features": [create_feature(vertices.tolist(), id="plot")]}
    if system == "declared":
        content["crs"] = UTM_MEMBER

    count = DENSITY[1:5, 1:6].sum()
    assert read_regions(content).compute_counts(RESULT, raster) == {
        "plot": pytest.approx({"count": count, "per_hectare": count / 0.032}, rel=2e-3)
    }


def test_per_hectare_uses_only_area_inside_raster(read_regions, write_raster):
    raster = open_image(write_raster("a.tif", np.ones((45, 77, 3), np.uint8)))
    features = [
        create_feature(create_ring(-50, -50, 200, 200), id="all"),
        create_feature(create_ring(100, 0, 200, 40), id="outside"),
    ]
    counts = read_regions({"features": features}).compute_counts(RESULT, raster)
    hectares = 77 * 45 * 0.25 / 10_000
    assert counts["all"]["per_hectare"] == pytest.approx(RESULT.count / hectares, rel=2e-3)
    assert counts["outside"] == {"outside": True}


@pytest.mark.parametrize(
    "content",
    [
        [],
        {"features": []},
        {"features": [7]},
        {"features": [{"geometry": None}]},
        {"type": "Point", "coordinates": [0, 0]},
        {"type": "Polygon"},
        {"type": "Polygon", "coordinates": []},
        {"type": "Polygon", "coordinates": 7},
        create_feature([[0, 0], [1, 1]]),
        create_feature([[0, 0], [1, "a"], [2, 0]]),
        create_feature([[0, 0], [1, float("nan")], [2, 0]]),
    ],
)
def test_malformed_file_raises_input_error(read_regions, content):
    with pytest.raises(InputError, match=r"regions\.geojson: not GeoJSON polygons"):
        read_regions(content)


@pytest.mark.parametrize(
    "crs", [{"properties": {"name": "local"}}, "EPSG:32611", {"properties": 7}]
)
def test_malformed_crs_raises_input_error(read_regions, crs):
    with pytest.raises(InputError, match=r"regions\.geojson: "):
        read_regions(create_feature(create_ring(0, 0, 9, 9), crs=crs))


def test_missing_file_raises(tmp_path):
    with pytest.raises(MissingFileError):
        Regions.read(tmp_path / "missing.geojson")


def test_overlapping_polygons_with_one_name_count_once(read_regions):
    features = [create_feature(create_ring(left, 0, left + 32, 40), id="a") for left in (0, 8)]
    counts = read_regions({"features": features}).compute_counts(RESULT, IMAGE)
    assert counts == {"a": {"count": pytest.approx(DENSITY[:5, :5].sum())}}


def test_self_crossing_polygon_counts_both_lobes(read_regions):
    regions = read_regions(create_feature([[0, 0], [8, 8], [8, 0], [0, 8]], id="a"))
    assert regions.compute_counts(RESULT, IMAGE)["a"]["count"] == pytest.approx(DENSITY[0, 0] / 2)


@pytest.mark.parametrize(
    "ring",
    [create_ring(100, 0, 200, 40), create_ring(77, 0, 99, 45), [[70, 60], [90, 40], [90, 60]]],
    ids=["apart", "touching", "bounds_overlap"],
)
def test_region_that_misses_image_is_outside(read_regions, ring):
    regions = read_regions(create_feature(ring, id="a"))
    assert regions.compute_counts(RESULT, IMAGE) == {"a": {"outside": True}}


@pytest.fixture
def raster(write_raster):
    return open_image(write_raster("a.tif", np.ones((45, 77, 3), np.uint8)))


def create_map_ring(raster, crs):
    return raster.to_map(np.array(create_ring(8, 8, 48, 40), float), crs).tolist()


@pytest.mark.parametrize("corner", [(10.2, 20.3), (-110.5, 33.9), (151.2, -33.9), (-27, 0)])
def test_longitude_and_latitude_that_miss_raster_are_outside(read_regions, raster, corner):
    ring = create_ring(*corner, corner[0] + 0.5, corner[1] + 0.5)
    counts = read_regions(create_feature(ring, id="a")).compute_counts(RESULT, raster)
    assert counts == {"a": {"outside": True}}


@pytest.mark.parametrize(
    ("crs", "distant_ring"),
    [
        ("OGC:CRS84", create_ring(10.2, 20.3, 10.3, 20.4)),
        ("OGC:CRS84", create_ring(-40, -10, -10, 10)),
        ("EPSG:32611", create_ring(200000, 100000, 200100, 100100)),
        (None, create_ring(4e6, 4e6, 5e6, 5e6)),
    ],
)
def test_distant_polygon_does_not_affect_others(read_regions, raster, crs, distant_ring):
    ring = create_map_ring(raster, crs) if crs else create_ring(8, 8, 48, 40)
    features = [create_feature(ring, id="near"), create_feature(distant_ring, id="far")]
    counts = read_regions({"features": features}).compute_counts(RESULT, raster)
    assert counts["near"]["count"] == pytest.approx(DENSITY[1:5, 1:6].sum(), rel=1e-4)
    assert counts["far"] == {"outside": True}


@pytest.mark.parametrize("bounds", [(-124.5, 32.5, -114.1, 42.1), (-180, -90, 180, 90)])
def test_large_polygon_in_degrees_contains_raster(read_regions, raster, bounds):
    content = create_feature(create_ring(*bounds), id="a")
    if bounds[0] == -180:
        content["crs"] = {"properties": {"name": "EPSG:4326"}}
    counts = read_regions(content).compute_counts(RESULT, raster)
    assert counts["a"]["count"] == pytest.approx(RESULT.count)


def test_regions_on_both_sides_of_antimeridian_partition_raster(read_regions, write_raster):
    values = np.ones((45, 77, 3), np.uint8)
    raster = open_image(write_raster("a.tif", values, "EPSG:32760", (819430, 8118010)))
    features = [create_feature(create_ring(west, -18, west + 1, -16)) for west in (179, -180)]
    counts = read_regions({"features": features}).compute_counts(RESULT, raster)
    assert sum(region["count"] for region in counts.values()) == pytest.approx(RESULT.count)


def test_ambiguous_coordinates_raise_input_error(read_regions, raster):
    with pytest.raises(InputError, match=r"regions\.geojson: .* could be pixels, or longitude"):
        read_regions(create_feature(create_ring(5.9, 7.3, 15, 25))).compute_counts(RESULT, raster)


def test_unknown_epsg_code_raises_input_error(read_regions, raster):
    content = create_feature(create_ring(0, 0, 9, 9), crs={"properties": {"name": "EPSG:1"}})
    with pytest.raises(InputError, match=r"regions\.geojson: has the unknown CRS"):
        read_regions(content).compute_counts(RESULT, raster)


def test_longitude_and_latitude_require_georeferenced_image(read_regions):
    regions = read_regions(create_feature(create_ring(10.2, 20.3, 10.3, 20.4)))
    with pytest.raises(InputError, match=r"is not georeferenced.*longitude and latitude"):
        regions.compute_counts(RESULT, IMAGE)


@pytest.fixture
def write_layer(tmp_path):
    pyogrio = pytest.importorskip("pyogrio")

    def write(name, geometries, columns, crs="EPSG:32611", **options):
        pyogrio.raw.write(
            tmp_path / name,
            shapely.to_wkb(geometries),
            [np.array(values) for values in columns.values()],
            list(columns),
            geometry_type=geometries[0].geom_type,
            crs=crs,
            **options,
        )
        return tmp_path / name

    return write


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize("name", ["plots.shp", "plots.gpkg"])
@pytest.mark.parametrize("crs", ["EPSG:32611", "EPSG:4326", "EPSG:2229", None])
def test_shapefile_and_geopackage_are_read(write_layer, raster, name, crs):
    polygon = shapely.Polygon(create_map_ring(raster, crs) if crs else create_ring(8, 8, 48, 40))
    columns = {"NAME": np.array(["forêt", None, None], object), "id": [1, 2, np.nan]}
    regions = Regions.read(write_layer(name, [polygon] * 3, columns, crs))
    counts = regions.compute_counts(RESULT, raster)
    assert list(counts) == ["forêt", "2", "region 3"]
    assert counts["2"]["count"] == pytest.approx(DENSITY[1:5, 1:6].sum(), rel=1e-4)


def test_shapefile_digest_covers_its_attribute_table(write_layer):
    polygons = [shapely.box(0, 0, 9, 9)]
    digests = {Regions.read(write_layer("a.shp", polygons, {"id": [n]})).digest for n in (1, 2)}
    assert len(digests) == 2


def test_geopackage_must_have_one_polygon_layer(write_layer):
    path = write_layer("a.gpkg", [shapely.Point(0, 0)], {}, layer="trees")
    with pytest.raises(InputError, match="has 0 layers of polygons"):
        Regions.read(path)
    write_layer("a.gpkg", [shapely.box(0, 0, 9, 9)], {}, layer="plots")
    assert list(Regions.read(path).polygons) == ["region 1"]
    write_layer("a.gpkg", [shapely.box(0, 0, 9, 9)], {}, layer="lakes")
    with pytest.raises(InputError, match=r"has 2 layers of polygons \(.*lakes"):
        Regions.read(path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["a.shp", "a.gpkg"])
@pytest.mark.parametrize("size", [0, 120])
def test_truncated_vector_file_raises_input_error(write_layer, name, size):
    path = write_layer(name, [shapely.box(0, 0, 9, 9)], {})
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(InputError, match=name):
        Regions.read(path)


def test_map_coordinates_require_georeferenced_image(read_regions):
    regions = read_regions(create_feature(create_ring(0, 0, 9, 9), crs=UTM_MEMBER))
    with pytest.raises(InputError, match="is not georeferenced"):
        regions.compute_counts(RESULT, IMAGE)
