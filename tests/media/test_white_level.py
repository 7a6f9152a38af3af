"""High-bit-depth values must scale to 8 bits by the bulk of the image, not by its outliers."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from psgcnet.media.images import open_image
from psgcnet.media.pixels import combine_white_levels, estimate_white_level

RGB = np.random.default_rng(0).integers(30, 170, (48, 64, 3), dtype=np.uint8)


def read_patch(path, **options):
    image = open_image(path)
    return image.decode(**options).read((0, 0, *image.size), image.size)


def scale_to(white_level, dtype):
    values = RGB * (white_level / 255)
    return (values if dtype == "float32" else values.round()).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "white_level", "outlier"),
    [
        ("uint16", 255, 4095),
        ("uint16", 1023, 4095),
        ("uint16", 1023, 2000),
        ("uint16", 4095, 65535),
        ("uint16", 16383, 65535),
        ("int16", 4095, -9999),
        ("float32", 1, 1.02),
        ("float32", 1, 300),
        ("float32", 1, 3e38),
        ("float32", 255, 256),
    ],
)
@pytest.mark.filterwarnings("error")
def test_one_outlier_changes_no_other_pixel(write_raster, dtype, white_level, outlier):
    values = scale_to(white_level, dtype)
    values[0, 0] = outlier
    assert (read_patch(write_raster("a.tif", values)).rgb[1:] == RGB[1:]).all()


@pytest.mark.parametrize(("dtype", "fill_value"), [("uint16", 65535), ("float32", 3.4e38)])
def test_large_saturated_area_changes_no_other_pixel(write_raster, dtype, fill_value):
    values = scale_to(4095, dtype)
    values[:30] = fill_value
    assert (read_patch(write_raster("a.tif", values)).rgb[30:] == RGB[30:]).all()


def test_nodata_and_transparent_pixels_are_not_in_statistics(write_raster):
    values = np.dstack([scale_to(1023, "uint16"), np.full(RGB.shape[:2], 65535, np.uint16)])
    values[:10, :, :3] = 9999
    values[10:20] = (50000, 50000, 50000, 0)
    path = write_raster("a.tif", values, nodata=9999, photometric="rgb", alpha="yes")
    assert open_image(path).white_level == 1023


def test_sparse_bright_objects_are_not_clipped():
    values = np.full((100, 100, 1), 0.2, np.float32)
    values[:5, :10] = 0.75
    assert estimate_white_level(values) == 1


@pytest.mark.parametrize(("dtype", "white_level"), [("float32", 0.05), ("uint16", 2047)])
def test_dark_data_is_scaled_to_typical_exposure(write_raster, dtype, white_level):
    rgb = read_patch(write_raster("a.tif", scale_to(white_level, dtype))).rgb
    assert rgb.max() == 204
    assert np.corrcoef(rgb.ravel(), RGB.ravel())[0, 1] > 0.999


@pytest.mark.parametrize("value", [0, np.nan, -1])
def test_image_without_positive_values_has_a_white_level(value):
    assert estimate_white_level(np.full((4, 4, 1), value, np.float32)) == 1


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_outlier_in_grayscale_file_changes_no_other_pixel(tmp_path, name):
    values = scale_to(4095, "uint16")[..., 0]
    values[0, 0] = 65535
    Image.fromarray(values).save(tmp_path / name)
    assert (read_patch(tmp_path / name).rgb[1:] == RGB[1:, :, :1]).all()


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("bands", [[0, 1, 2], [0, 1, 2, 3], [0, 3]], ids=["RGB", "RGBA", "LA"])
def test_12_bit_values_in_16_bit_png(write_raster, bands):
    alpha = np.full(RGB.shape[:2], 200, np.uint16)  # its high byte is zero
    alpha[:, :8] = 0
    values = np.dstack([scale_to(4095, "uint16"), alpha])[..., bands]
    path = write_raster("a.png", values, driver="PNG")
    path.with_name("a.png.aux.xml").unlink()

    patch = read_patch(path)
    assert open_image(path).white_level == 4095
    assert (patch.rgb[:, 8:] == RGB[:, 8:, : 1 if len(bands) == 2 else 3]).all()
    assert np.array_equal(patch.valid, alpha > 0) if 3 in bands else patch.valid is None


def test_high_bit_depth_image_is_transposed(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 8
    Image.fromarray(scale_to(4095, "uint16")[..., 0]).save(tmp_path / "a.png", exif=exif)
    assert (read_patch(tmp_path / "a.png").rgb == np.rot90(RGB[..., :1])).all()


def test_model_white_level_in_integers_does_not_apply_to_reflectance(write_raster):
    path = write_raster("a.tif", scale_to(1, "float32"))
    assert (read_patch(path, white_level=65535).rgb == RGB).all()


def test_model_white_level_keeps_dark_reflectance_dark(write_raster):
    path = write_raster("a.tif", scale_to(0.1, "float32"))
    assert read_patch(path, white_level=1).rgb.max() == 17


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([], None),
        ([None, None], None),
        ([None, 4095], 4095),
        ([4095, 65535], 4095),
        ([4095] * 20 + [65535] * 2, 4095),
        ([1023] * 5 + [4095] * 5, 4095),
    ],
)
def test_saturated_images_do_not_set_dataset_white_level(levels, expected):
    assert combine_white_levels(levels) == expected
