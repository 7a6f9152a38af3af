"""Every supported encoding of an image must decode to the same EXIF-transposed 8-bit RGB pixels."""

from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from psgcnet import extras
from psgcnet.errors import InputError, MissingDependencyError, ParameterError
from psgcnet.media import images, rasters, video
from psgcnet.media.files import is_unsupported_media
from psgcnet.media.images import is_image, list_skipped_parts, open_image

# The transposition from the displayed image to the stored pixels, by EXIF orientation.
STORED_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}

GLOBAL_STATE_SCRIPT = """
import sys
import warnings

import numpy  # adds its own warning filters
from PIL import Image

def get_global_state():
    return Image.MAX_IMAGE_PIXELS, list(warnings.filters)

expected = get_global_state()
from psgcnet.media.images import open_image
assert get_global_state() == expected, "changed by the import"

width, height = open_image(sys.argv[1]).size
assert width * height > 2 * Image.MAX_IMAGE_PIXELS
assert get_global_state() == expected, "changed by open_image"
"""


@pytest.fixture
def rgb(synthetic_sample):
    return synthetic_sample[0]


@pytest.fixture(scope="module")
def large_image_path(tmp_path_factory):
    """A PNG of 200 megapixels, which is over Pillow's default limit."""
    path = tmp_path_factory.mktemp("large_image") / "large.png"
    Image.new("1", (20000, 10000)).save(path, compress_level=1)
    return path


def read_patch(source, **options):
    image = open_image(source)
    return image.decode(**options).read((0, 0, *image.size), image.size)


def compute_mean_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(int) - expected).mean()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", STORED_TRANSPOSITIONS)
def test_exif_orientation_is_applied(tmp_path, rgb, orientation, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"a{suffix}"
    Image.fromarray(rgb).transpose(STORED_TRANSPOSITIONS[orientation]).save(path, exif=exif)
    assert compute_mean_error(read_patch(path).rgb, rgb) < 5
    with Image.open(path) as image:
        assert compute_mean_error(read_patch(image).rgb, rgb) < 5


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("L", "a.jpg"),
        ("P", "a.png"),
        ("RGBA", "a.png"),
        ("LA", "a.png"),
        ("CMYK", "a.jpg"),
        ("CMYK", "a.tif"),
        ("P", "a.tif"),
        ("RGB", "a.BMP"),
        ("1", "a.png"),
    ],
)
def test_color_mode_is_converted_to_rgb(tmp_path, rgb, mode, name):
    image = Image.fromarray(rgb).convert(mode)
    image.save(tmp_path / name, quality=95)
    patch = read_patch(tmp_path / name)
    assert compute_mean_error(patch.rgb, np.array(image.convert("RGB"))) < 3
    assert patch.valid is None


def test_mpo_decodes_first_frame(tmp_path, rgb):
    path = tmp_path / "a.jpg"
    second_frame = Image.new("RGB", (40, 30))
    Image.fromarray(rgb).save(path, "MPO", save_all=True, append_images=[second_frame], quality=95)
    assert compute_mean_error(read_patch(path).rgb, rgb) < 3


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("white_level", [4095, 65535])
def test_high_bit_depth_grayscale_is_normalized(tmp_path, rgb, name, white_level):
    gray = rgb[..., 1]
    Image.fromarray((gray * (white_level / 255)).round().astype(np.uint16)).save(tmp_path / name)
    assert compute_mean_error(read_patch(tmp_path / name).rgb, np.dstack([gray] * 3)) == 0


def test_model_white_level_overrides_lower_estimate(tmp_path):
    Image.fromarray(np.full((4, 4), 257 * 10, np.uint16)).save(tmp_path / "dark.png")
    assert (read_patch(tmp_path / "dark.png", white_level=65535).rgb == 10).all()


@pytest.mark.parametrize(
    ("dtype", "white_level"), [("uint16", 65535), ("uint16", 4095), ("float32", 1)]
)
def test_high_bit_depth_raster_is_normalized(write_raster, rgb, dtype, white_level):
    path = write_raster("a.tif", (rgb * (white_level / 255)).astype(dtype))
    assert compute_mean_error(read_patch(path).rgb, rgb) < 0.1


def test_16_bit_color_png_is_normalized(write_raster, rgb):
    path = write_raster("a.png", rgb.astype(np.uint16) * 257, driver="PNG")
    assert compute_mean_error(read_patch(path).rgb, rgb) == 0


def test_raster_windows_share_one_white_level(write_raster, monkeypatch):
    monkeypatch.setattr(rasters, "_MAX_IN_MEMORY_PIXELS", 0)
    values = np.full((64, 128, 3), 257 * 10, np.uint16)
    values[:, 64:] = 257 * 200
    reader = open_image(write_raster("a.tif", values)).decode()
    assert reader.patch is None  # windows are read from the file
    assert (reader.read((0, 0, 32, 32), (32, 32)).rgb == 10).all()


@pytest.mark.parametrize("options", [{"photometric": "rgb"}, {"photometric": "minisblack"}, {}])
def test_nonzero_fourth_band_is_not_transparency(write_raster, rgb, options):
    infrared = rgb[..., 0] // 2 + 1
    patch = read_patch(write_raster("a.tif", np.dstack([rgb, infrared]), **options))
    assert compute_mean_error(patch.rgb, rgb) == 0
    assert patch.valid is None


def test_pixel_is_invalid_only_if_all_bands_are_nodata(write_raster, rgb):
    values = rgb.copy()
    values[:, :50] = 0
    values[:, 50:60, 0] = 0
    valid = read_patch(write_raster("a.tif", values, nodata=0)).valid
    assert not valid[:, :50].any()
    assert valid[:, 50:].all()


@pytest.mark.parametrize(
    ("crs", "origin", "pixel_size", "expected_meters"),
    [
        ("EPSG:32611", (500000, 3750000), 0.5, (0.5, 0.5)),
        ("EPSG:32611+5703", (500000, 3750000), 0.5, (0.5, 0.5)),
        ("EPSG:2229", (6500000, 1800000), 1, (0.3048, 0.3048)),
        ("EPSG:3857", (0, 8399738), 1, (0.5, 0.5)),
        ("EPSG:4326", (10, 60), 1e-5, (0.558, 1.114)),
    ],
)
def test_ground_resolution_is_in_meters(
    write_raster, rgb, crs, origin, pixel_size, expected_meters
):
    path = write_raster("a.tif", rgb, crs, origin, pixel_size)
    assert open_image(path).ground_resolution == pytest.approx(expected_meters, rel=0.005)


def test_adjacent_resized_regions_match_resized_image(rgb):
    reader = open_image(rgb).decode()
    expected = reader.read((0, 0, 320, 240), (480, 360)).rgb
    halves = [reader.read((left, 0, left + 160, 240), (240, 360)).rgb for left in (0, 160)]
    assert np.abs(np.hstack(halves).astype(int) - expected).max() <= 1


@pytest.mark.filterwarnings("error")
def test_image_over_pillow_limit_opens_without_warning(large_image_path):
    assert open_image(large_image_path).size == (20000, 10000)


def test_pillow_limit_and_warning_filters_are_unchanged(run_python, large_image_path):
    result = run_python("-c", GLOBAL_STATE_SCRIPT, large_image_path)
    assert result.returncode == 0, result.stderr


def test_image_over_decoding_limit_is_rejected(large_image_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_DECODED_PIXELS", 10**8)
    pillow_limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(InputError, match=r"large\.png: has over.*TIFF"):
        open_image(large_image_path)
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_truncated_image_raises_input_error(tmp_path, rgb, suffix):
    path = tmp_path / f"truncated{suffix}"
    Image.fromarray(rgb).save(path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(InputError, match="copy it again") as raised:
        open_image(path).verify()
    assert raised.value.path == path


def test_vrt_with_tiff_suffix_is_rejected(tmp_path):
    pytest.importorskip("rasterio")
    band = '<VRTRasterBand dataType="Byte" band="1"/>'
    path = tmp_path / "a.tif"
    path.write_text(f'<VRTDataset rasterXSize="1" rasterYSize="1">{band}</VRTDataset>')
    with pytest.raises(InputError, match="not a TIFF"):
        open_image(path)


@pytest.mark.parametrize("array", [np.zeros((4, 4, 3)), np.zeros((3, 4, 4), np.uint8)])
def test_array_with_wrong_dtype_or_shape_is_rejected(array):
    with pytest.raises(ParameterError, match="H x W x 3 uint8"):
        open_image(array)


@pytest.fixture
def save_heic():
    pillow_heif = pytest.importorskip("pillow_heif")

    def save(image, path, **options):
        pillow_heif.from_pillow(image).save(path, quality=90, **options)

    return save


def create_rotation_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif.tobytes()


def test_avif_is_decoded_and_transposed(tmp_path, rgb):
    stored = Image.fromarray(rgb).transpose(STORED_TRANSPOSITIONS[6])
    stored.save(tmp_path / "a.avif", exif=create_rotation_exif(), speed=10)
    assert is_image(tmp_path / "a.avif")
    assert compute_mean_error(read_patch(tmp_path / "a.avif").rgb, rgb) < 5


@pytest.mark.parametrize("name", ["a.HEIC", "misnamed.jpg"])
def test_heic_is_decoded_and_transposed(tmp_path, rgb, save_heic, name):
    stored = Image.fromarray(rgb[:64, :96]).transpose(STORED_TRANSPOSITIONS[6])
    save_heic(stored, tmp_path / name, exif=create_rotation_exif())
    assert is_image(tmp_path / name)
    assert compute_mean_error(read_patch(tmp_path / name).rgb, rgb[:64, :96]) < 5


def test_heic_without_extra_gives_install_command(tmp_path, rgb, save_heic, monkeypatch):
    save_heic(Image.fromarray(rgb[:64, :64]), tmp_path / "a.heic")
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(MissingDependencyError, match=r"\[heif\]"):
        open_image(tmp_path / "a.heic")


@pytest.mark.parametrize("suffix", [".avif", ".heic", ".jp2"])
@pytest.mark.parametrize("fraction", [0.02, 0.8])
def test_truncated_recent_format_raises_input_error(tmp_path, rgb, save_heic, suffix, fraction):
    pytest.importorskip("rasterio")
    path = tmp_path / f"a{suffix}"
    save = save_heic if suffix == ".heic" else Image.Image.save
    save(Image.fromarray(rgb[:128, :128]), path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(InputError, match="copy it again"):
        read_patch(path)


@pytest.mark.parametrize(
    ("name", "options", "count", "expected"),
    [
        ("a.tif", {}, 1, []),
        ("a.tif", {}, 2, ["page 2"]),
        ("a.tif", {"big_tiff": True}, 4, ["pages 2 to 4"]),
        ("a.png", {}, 3, ["frames 2 to 3"]),
        ("a.webp", {}, 2, ["frame 2"]),
        ("a.mpo", {}, 2, []),
    ],
)
def test_further_pages_are_listed_as_skipped(tmp_path, name, options, count, expected):
    first, *others = (Image.new("RGB", (8, 8), (50 * index, 0, 0)) for index in range(count))
    first.save(tmp_path / name, save_all=True, append_images=others, **options)
    assert list_skipped_parts(open_image(tmp_path / name)) == expected


def test_overviews_and_masks_are_not_skipped_parts(write_raster, rgb):
    import rasterio

    path = write_raster("a.tif", rgb)
    with rasterio.open(path, "r+") as dataset:
        dataset.write_mask(True)
        dataset.build_overviews([2, 4])
    assert list_skipped_parts(open_image(path)) == []
    write_raster("a.tif", rgb, append_subdataset=True)
    assert list_skipped_parts(open_image(path)) == ["page 2"]


def test_unsupported_suffixes_are_disjoint_from_supported_ones():
    assert all(is_unsupported_media(Path(name)) for name in ("a.DNG", "a.gif", "a.flv"))
    for suffix in (*images.SUFFIXES, *video.SUFFIXES, ".csv", ".xml", ".tfw"):
        assert not is_unsupported_media(Path(f"a{suffix}"))


def test_decoding_jpeg_imports_no_optional_library(run_python, write_files):
    script = (
        "import sys; from psgcnet.media.images import open_image; "
        "open_image(sys.argv[1]).decode(); print(*sys.modules)"
    )
    modules = run_python("-c", script, write_files({"a.jpg": (8, 8)}) / "a.jpg").stdout.split()
    assert "PIL.JpegImagePlugin" in modules
    assert not {"rasterio", "pillow_heif", "defusedxml", "PIL.AvifImagePlugin"} & set(modules)
