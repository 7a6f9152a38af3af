"""Typed access to the values of a parsed label file. A mismatch raises InputError.

`name` identifies the value in the error message, usually by its key.
"""

import math
import reprlib
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from psgcnet.data.records import Points
from psgcnet.errors import InputError
from psgcnet.media.pixels import Size

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

_CLASS_ATTRIBUTES = ("label", "class", "species")
_TYPE_DESCRIPTIONS: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}


def has_keys(value: object, *keys: str) -> bool:
    return isinstance(value, dict) and all(key in value for key in keys)


def require_type[T](value: object, expected_type: type[T], name: str) -> T:
    """Return `value` if it is an `expected_type`, which is dict, list or str."""
    if not isinstance(value, expected_type):
        raise create_value_error(name, _TYPE_DESCRIPTIONS[expected_type], value)
    return value


def get_value(record: dict[str, Any], key: str) -> Any:
    """Return a required value of any type."""
    if key not in record:
        raise InputError(f"an entry has no {key!r}")
    return record[key]


def get_required[T](record: dict[str, Any], key: str, expected_type: type[T]) -> T:
    return require_type(get_value(record, key), expected_type, key)


def get_optional[T](record: dict[str, Any], key: str, expected_type: type[T]) -> T:
    """Return an empty `expected_type` if the value is missing, null or empty."""
    return require_type(record.get(key) or expected_type(), expected_type, key)


def get_records(record: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Return a required list of objects."""
    return [require_type(item, dict, f"{key}[]") for item in get_required(record, key, list)]


def get_number(record: dict[str, Any], key: str) -> float:
    return convert_to_number(get_value(record, key), key)


def get_finite_number(record: dict[str, Any], key: str, *, default: float) -> float:
    """Return `default` if the value is missing, null, empty or zero."""
    number = convert_to_number(record.get(key) or default, key)
    if not math.isfinite(number):
        raise create_value_error(key, "a finite number", number)
    return number


def get_numbers(record: dict[str, Any], *keys: str) -> list[float]:
    return [get_number(record, key) for key in keys]


def get_image_size(record: dict[str, Any], width_key: str, height_key: str) -> Size | None:
    """Return None if the width or the height is missing or zero."""
    width = int(get_finite_number(record, width_key, default=0))
    height = int(get_finite_number(record, height_key, default=0))
    return (width, height) if width and height else None


def get_class_attribute(attributes: dict[str, Any]) -> str:
    """Return the value of the attribute that names a feature's class, or the empty name."""
    values_by_key = {key.lower(): value for key, value in attributes.items()}
    for key in _CLASS_ATTRIBUTES:
        value = values_by_key.get(key)
        if isinstance(value, float) and value.is_integer():  # integers, in a column with nulls
            return str(int(value))
        if value is not None and str(value) not in ("", "nan"):
            return str(value)
    return ""


def get_child_texts(element: "Element | None") -> dict[str, Any]:
    """Return the text of an XML element's children by tag."""
    if element is None:
        return {}
    return {child.tag: (child.text or "").strip() for child in element}


def convert_to_number(value: Any, name: str) -> float:
    """Convert a number or a numeric string. NaN and infinity pass."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise create_value_error(name, "a number", value) from error


def convert_to_rows(value: Any, column_count: int, name: str) -> NDArray[np.float64]:
    """Convert flat or nested numbers to an (N, column_count) array. A null becomes NaN."""
    try:
        return np.array(value, np.float64).reshape(-1, column_count)
    except (TypeError, ValueError, OverflowError) as error:
        raise create_value_error(name, f"numbers in groups of {column_count}", value) from error


def convert_to_point(value: Any, name: str) -> NDArray[np.float64]:
    """Convert one x, y pair to a (2,) array."""
    points = convert_to_rows(value, 2, name)
    if len(points) != 1:
        raise create_value_error(name, "one x, y pair", value)
    return points[0]


def convert_to_vertices(value: Any, name: str) -> Points:
    """Convert the x, y pairs of a shape to an (N, 2) array with N >= 1."""
    vertices = convert_to_rows(value, 2, name)
    if not len(vertices):
        raise create_value_error(name, "at least one x, y pair", value)
    return vertices


def create_value_error(name: str, expected: str, value: object) -> InputError:
    return InputError(f"{name!r} must be {expected}, got {reprlib.repr(value)}")
