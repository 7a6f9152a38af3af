"""Georeferencing, transparency, and VRT mosaics."""

import socket

import numpy as np
import pytest
from PIL import Image

from psgcnet.errors import InputError
from psgcnet.media.images import ImageFile, is_image, list_dependencies, open_image
from psgcnet.media.rasters import get_georeferenced_raster

rasterio = pytest.importorskip("rasterio")
pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

RGB = np.random.default_rng(0).integers(30, 230, (32, 48, 3), dtype=np.uint8)
IS_OPAQUE = np.indices(RGB.shape[:2])[1] >= 16
WORLD_FILE = "0.5\n0\n0\n-0.5\n500000.25\n3749999.75\n"
UTM = rasterio.CRS.from_epsg(32611)
AUX_XML = f"<PAMDataset><SRS>{UTM.to_wkt()}</SRS></PAMDataset>"


def read_patch(path):
    image = open_image(path)
    return image.decode().read((0, 0, *image.size), image.size)


def assert_georeferenced(path):
    raster = get_georeferenced_raster(open_image(path))
    assert raster.ground_resolution == pytest.approx((0.5, 0.5), rel=1e-3)
    np.testing.assert_allclose(raster.to_map(np.zeros((1, 2)), UTM), [[500000, 3750000]], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "world_name"),
    [("a.tif", "a.tfw"), ("a.png", "a.wld"), ("a.png", "a.pngw"), ("a.JPG", "a.JGW")],
)
@pytest.mark.parametrize("has_prj", [False, True])
def test_world_file_with_crs_is_georeference(write_files, name, world_name, has_prj):
    crs_file = {f"{name}.aux.xml": AUX_XML}
    if has_prj:
        crs_file = {"a.prj": UTM.to_wkt(version="WKT1_ESRI")}
    directory = write_files({name: (48, 32), world_name: WORLD_FILE} | crs_file)
    assert_georeferenced(directory / name)
    assert {path.name for path in list_dependencies(directory / name)} >= {world_name, *crs_file}


def test_aux_xml_alone_is_georeference(write_raster):
    path = write_raster("a.png", RGB, driver="PNG")
    assert_georeferenced(path)
    assert (read_patch(path).rgb == RGB).all()


def test_world_file_without_crs_logs_one_warning(write_files, caplog):
    directory = write_files({"a.jpg": (8, 8), "a.jgw": WORLD_FILE})
    assert [open_image(directory / "a.jpg").ground_resolution for _ in range(2)] == [None, None]
    assert caplog.text.count("no CRS") == 1


def test_irrelevant_sidecars_do_not_require_gdal(write_files):
    statistics = '<PAMDataset><PAMRasterBand band="1"><Histograms/></PAMRasterBand></PAMDataset>'
    directory = write_files({"a.jpg": (8, 8), "a.jpg.aux.xml": statistics, "a.prj": UTM.to_wkt()})
    assert isinstance(open_image(directory / "a.jpg"), ImageFile)


def test_malformed_prj_raises_input_error(write_files):
    directory = write_files({"a.png": (8, 8), "a.pgw": WORLD_FILE, "a.prj": "UTM"})
    with pytest.raises(InputError, match=r"a\.png: a\.prj is not a CRS"):
        open_image(directory / "a.png")


def test_truncated_jpeg_with_sidecars_raises_input_error(write_files):
    path = write_files({"a.jpg": (64, 64), "a.jgw": WORLD_FILE, "a.jpg.aux.xml": AUX_XML}) / "a.jpg"
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(InputError, match="truncated"):
        read_patch(path)


def test_crs_without_transform_is_no_georeference(tmp_path):
    layout = {"width": 48, "height": 32, "count": 3, "dtype": "uint8"}
    with rasterio.open(tmp_path / "a.tif", "w", crs="EPSG:4326", **layout) as dataset:
        dataset.write(RGB.transpose(2, 0, 1))
    image = open_image(tmp_path / "a.tif")
    assert image.ground_resolution is None and image.crs is None


def test_coordinates_outside_crs_raise_input_error(write_raster):
    with pytest.raises(InputError, match=r"a\.tif: its center .* correct CRS"):
        get_georeferenced_raster(open_image(write_raster("a.tif", RGB, "EPSG:4326")))


@pytest.mark.parametrize("is_georeferenced", [True, False])
@pytest.mark.parametrize(
    ("names", "dtype", "opaque_value", "nodata"),
    [
        ("red green blue alpha", "uint8", 255, None),
        ("red green blue alpha", "uint8", 255, 0),
        ("red green blue alpha", "uint16", 1, None),
        ("red green blue alpha", "float32", 1, None),
        ("red green blue undefined alpha", "uint8", 255, None),
        ("gray undefined undefined undefined undefined alpha", "uint16", 65535, None),
        ("gray alpha", "uint8", 255, None),
        ("gray undefined alpha", "float32", 255, None),
    ],
)
def test_alpha_band_is_mask(tmp_path, names, dtype, opaque_value, nodata, is_georeferenced):
    names = names.split()
    values = np.dstack([RGB, RGB])[..., : len(names)].astype(dtype)
    values[..., -1] = IS_OPAQUE * opaque_value
    layout = {"width": 48, "height": 32, "count": len(names), "dtype": dtype, "nodata": nodata}
    layout["photometric"] = "rgb" if "red" in names else "minisblack"
    if is_georeferenced:
        layout |= {"crs": UTM, "transform": rasterio.Affine(0.5, 0, 500000, 0, -0.5, 3750000)}
    with rasterio.open(tmp_path / "a.tif", "w", **layout) as dataset:
        dataset.colorinterp = [rasterio.enums.ColorInterp[name] for name in names]
        dataset.write(values.transpose(2, 0, 1))

    patch = read_patch(tmp_path / "a.tif")
    assert np.array_equal(patch.valid, IS_OPAQUE)
    assert (patch.rgb == RGB[..., : 3 if len(names) > 3 else 1])[IS_OPAQUE].all()


@pytest.mark.parametrize("is_internal", [True, False])
def test_mask_band_of_plain_tiff_is_mask(tmp_path, is_internal):
    Image.fromarray(RGB).save(tmp_path / "a.tif")
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_internal),
        rasterio.open(tmp_path / "a.tif", "r+") as dataset,
    ):
        dataset.write_mask(IS_OPAQUE)
    assert np.array_equal(read_patch(tmp_path / "a.tif").valid, IS_OPAQUE)


def test_mask_band_nodata_and_nan_combine(write_raster):
    values = RGB.astype(np.float32)
    values[:4] = np.finfo(np.float32).min
    values[4:8] = np.nan
    path = write_raster("a.tif", values, nodata=float(np.finfo(np.float32).min))
    with rasterio.open(path, "r+") as dataset:
        dataset.write_mask(IS_OPAQUE)
    valid = read_patch(path).valid
    assert not valid[:8].any() and np.array_equal(valid[8:], IS_OPAQUE[8:])


def test_nan_in_plain_tiff_is_masked(tmp_path):
    Image.fromarray(np.where(IS_OPAQUE, 0.5, np.nan).astype(np.float32)).save(tmp_path / "a.tif")
    assert np.array_equal(read_patch(tmp_path / "a.tif").valid, IS_OPAQUE)


def test_transparent_palette_entries_are_masked(write_files):
    directory = write_files({"a.pgw": WORLD_FILE, "a.prj": UTM.to_wkt()})
    indices = np.where(IS_OPAQUE, 2, RGB[..., 0] % 2).astype(np.uint8)
    image = Image.fromarray(indices)
    image.putpalette([0, 0, 0, 9, 9, 9, 10, 20, 30])
    image.save(directory / "a.png", transparency=bytes([0, 0, 255]))
    patch = read_patch(directory / "a.png")
    assert np.array_equal(patch.valid, IS_OPAQUE) and (patch.rgb[IS_OPAQUE] == (10, 20, 30)).all()


@pytest.mark.parametrize("white_level", [255, 4095])
def test_jpeg_2000_has_pixels_and_georeference(write_raster, white_level):
    values = (RGB * (white_level / 255)).round().astype(np.min_scalar_type(white_level))
    path = write_raster("a.jp2", values, driver="JP2OpenJPEG", reversible=True, quality=100)
    assert is_image(path) and (read_patch(path).rgb == RGB).all()
    assert_georeferenced(path)


def create_vrt(tile_names, band_attributes="", source_content="", mask=""):
    """A mosaic of 48x32 tiles in a row, laid out as by gdalbuildvrt."""
    bands = ""
    for band, color in enumerate(["Red", "Green", "Blue"], 1):
        sources = create_sources(tile_names, band, source_content)
        bands += (
            f'<VRTRasterBand dataType="Byte" band="{band}" {band_attributes}>'
            f"<ColorInterp>{color}</ColorInterp>{sources}</VRTRasterBand>"
        )
    return (
        f'<VRTDataset rasterXSize="{48 * len(tile_names)}" rasterYSize="32">'
        f'<SRS dataAxisToSRSAxisMapping="1,2">{UTM.to_wkt()}</SRS><Metadata><MDI/></Metadata>'
        f"<GeoTransform>500000, 0.5, 0, 3750000, 0, -0.5</GeoTransform>{bands}{mask}</VRTDataset>"
    )


def create_sources(tile_names, band, content=""):
    return "".join(
        f'<ComplexSource><SourceFilename relativeToVRT="1">{name}</SourceFilename>{content}'
        f'<SourceBand>{band}</SourceBand><SrcRect xOff="0" yOff="0" xSize="48" ySize="32"/>'
        f'<DstRect xOff="{48 * index}" yOff="0" xSize="48" ySize="32"/></ComplexSource>'
        for index, name in enumerate(tile_names)
    )


def test_vrt_mosaic_joins_its_tiles(write_raster, write_files):
    tile_paths = [write_raster("é & b.tif", RGB), write_raster("c.png", RGB[::-1], driver="PNG")]
    vrt = create_vrt(["../é &amp; b.tif", "../c.png"])
    path = write_files({"mosaics/a.vrt": vrt}) / "mosaics/a.vrt"
    assert is_image(path) and (read_patch(path).rgb == np.hstack([RGB, RGB[::-1]])).all()
    assert_georeferenced(path)
    assert [tile.resolve() for tile in list_dependencies(path)[:2]] == tile_paths


def test_vrt_mask_band_is_mask(write_raster, write_files):
    with rasterio.open(write_raster("b.tif", RGB), "r+") as dataset:
        dataset.write_mask(IS_OPAQUE)
    band = f'<VRTRasterBand dataType="Byte">{create_sources(["b.tif"], "mask,1")}</VRTRasterBand>'
    directory = write_files({"a.vrt": create_vrt(["b.tif"], mask=f"<MaskBand>{band}</MaskBand>")})
    assert np.array_equal(read_patch(directory / "a.vrt").valid, IS_OPAQUE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (create_vrt(["missing.tif"]), r"missing\.tif does not exist"),
        (create_vrt(["a.vrt"]), "not a local image file"),
        (create_vrt(["b.tif"], 'subClass="VRTDerivedRasterBand"'), "unsupported subClass"),
        (create_vrt(["b.tif"], 'subClass="VRTRawRasterBand"'), "unsupported subClass"),
        (create_vrt(["b.tif"], source_content="<PixelFunctionCode/>"), "unsupported element"),
        (create_vrt(["truncated.tif"]), "copy it again"),
        (create_vrt(["b.tif"])[:99], "not a VRT file"),
        ("<OGRVRTDataSource/>", "not a <VRTDataset>"),
        ("<VRTDataset/>", "cannot be read"),
    ],
    ids=range(9),
)
def test_unsupported_vrt_raises_input_error(write_raster, write_files, content, message):
    tile = write_raster("b.tif", RGB).read_bytes()
    directory = write_files({"a.vrt": content, "truncated.tif": tile[:2000]})
    with pytest.raises(InputError, match=message):
        read_patch(directory / "a.vrt")


@pytest.fixture
def loopback_url(monkeypatch):
    """The URL of a socket of this test, which fails the test if anything connects to it."""
    monkeypatch.setenv("GDAL_HTTP_TIMEOUT", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}/b.tif"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    "case", ["url", "vsicurl", "tile", "overview", "nested_overview", "mask", "aux_xml", "tile_aux"]
)
def test_reference_to_server_is_rejected(write_raster, write_files, loopback_url, case):
    remote_vrt = create_vrt([loopback_url])
    item = f'<MDI key="OVERVIEW_FILE">{loopback_url}</MDI>'
    remote_aux = f'<PAMDataset><Metadata domain="OVERVIEWS">{item}</Metadata></PAMDataset>'
    tiff = write_raster("a.tif", RGB).read_bytes()
    files = {
        "url": {"a.vrt": remote_vrt},
        "vsicurl": {"a.vrt": create_vrt([f"/vsicurl/{loopback_url}"])},
        "tile": {"a.vrt": create_vrt(["b.tif"]), "b.tif": remote_vrt},
        "overview": {"a.tif.ovr": remote_vrt},
        "nested_overview": {"a.tif.ovr": tiff, "a.tif.ovr.OVR": remote_vrt},
        "mask": {"a.tif.msk": remote_vrt},
        "aux_xml": {"a.tif.aux.xml": remote_aux},
        "tile_aux": {"a.vrt": create_vrt(["a.tif"]), "a.tif.aux.xml": remote_aux},
    }[case]
    directory = write_files(files)
    with pytest.raises(InputError):
        open_image(directory / ("a.vrt" if "a.vrt" in files else "a.tif")).decode(0.25)


def test_crs_that_is_a_url_is_not_fetched(write_raster, write_files, loopback_url):
    write_raster("b.tif", RGB)
    files = {"a.png": (8, 8), "a.png.aux.xml": AUX_XML, "a.vrt": create_vrt(["b.tif"])}
    for name in ("a.png.aux.xml", "a.vrt"):
        files[name] = files[name].replace(UTM.to_wkt(), loopback_url)
    directory = write_files(files | {"a.pgw": WORLD_FILE})
    assert open_image(directory / "a.png").ground_resolution is None
    assert open_image(directory / "a.vrt").ground_resolution is None


def test_external_overviews_are_used(write_raster):
    path = write_raster("a.tif", RGB)
    write_raster("a.tif.ovr", np.full((16, 24, 3), 7, np.uint8))
    assert (open_image(path).decode(0.5).patch.rgb == 7).all()
