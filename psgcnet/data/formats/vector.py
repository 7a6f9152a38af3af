"""The reader for shapefiles and GeoPackages, through pyogrio."""

from pathlib import Path

from psgcnet.data.formats.fields import get_class_attribute
from psgcnet.data.formats.geometry import reduce_geometry
from psgcnet.data.formats.limits import check_point_count
from psgcnet.data.records import ImageAnnotations, PointAnnotation
from psgcnet.errors import InputError
from psgcnet.media.vector_files import Layer, list_layers, read_layer


def load_layers(path: Path) -> list[Layer]:
    descriptions = list_layers(path)
    check_point_count(sum(layer.feature_count for layer in descriptions), path)
    layers = [read_layer(path, description) for description in descriptions]
    for layer in layers:
        for number, geometry in enumerate(layer.geometries, 1):
            if geometry is None:
                cause = f"feature {number} of layer {layer.name!r} has no readable geometry"
                raise InputError(cause, "delete that feature, or copy the file again", path=path)
    return layers


def read_layers(path: Path, content: list[Layer]) -> list[ImageAnnotations] | None:
    """A layer labels the image with the file's stem, or with its own name if there are several."""
    records = []
    for layer in content:
        annotations = []
        for index, geometry in enumerate(layer.geometries):
            attributes = {name: column[index] for name, column in layer.attributes.items()}
            class_name = get_class_attribute(attributes)
            points = reduce_geometry(geometry)
            annotations += [PointAnnotation(point, class_name) for point in points]
        record = ImageAnnotations.from_points(
            path.stem if len(content) == 1 else layer.name,
            annotations,
            units=layer.crs or "undeclared",
            is_exif_transposed=False,
            fallback_name=layer.name if len(content) == 1 else path.stem,
        )
        records.append(record)
    return records
