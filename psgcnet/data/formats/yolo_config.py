"""The files that describe a YOLO dataset: data.yaml, classes.txt and obj.names."""

from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from psgcnet.data.formats.parsing import parse_yaml, read_text
from psgcnet.errors import InputError

_STANDARD_NAMES = ("data.yaml", "dataset.yaml")


class YoloConfig(NamedTuple):
    path: Path | None  # of the YAML file
    class_names: dict[str, str]  # by ID
    keypoint_shape: tuple[int, int] | None  # the keypoint count, and 2 or 3 values for each
    split_entries: dict[str, list[str]]  # the directories and list files of each split
    base_directory: str = ""  # of `split_entries`


@lru_cache(maxsize=256)
def read_yolo_config(label_directory: Path) -> YoloConfig:
    """Read the nearest files, up to two directories higher. Discovery clears the cache."""
    class_names: dict[str, str] = {}
    for directory in (label_directory, *label_directory.parents[:2]):
        class_names = class_names or _read_name_list(directory)
        if config := _find_yaml_config(directory):
            if not (class_names or config.class_names):
                raise InputError(f"{config.path} has no 'names' list", "add the class names to it")
            return config._replace(class_names=class_names or config.class_names)
    return YoloConfig(None, class_names, None, {})


@lru_cache(maxsize=256)
def _find_yaml_config(directory: Path) -> YoloConfig | None:
    for path in (directory / name for name in _STANDARD_NAMES):
        if path.is_file():
            # This error is reported for the label file, so its cause names the YAML file.
            try:
                content = parse_yaml(path)
            except InputError as error:
                raise InputError(f"{path} {error.cause}", "fix that file") from error
            return _convert_to_config(path, content if isinstance(content, dict) else {})

    configs = []
    for path in directory.glob("*.y*ml"):
        try:
            content = parse_yaml(path)
        except InputError:  # not necessarily a file of this dataset
            continue
        if isinstance(content, dict) and {"names", "train"} <= content.keys():
            configs.append(_convert_to_config(path, content))
    return configs[0] if len(configs) == 1 else None


def clear_yolo_config_cache() -> None:
    read_yolo_config.cache_clear()
    _find_yaml_config.cache_clear()


def _read_name_list(directory: Path) -> dict[str, str]:
    for path in (directory / name for name in ("classes.txt", "obj.names", "classes.names")):
        if path.is_file():
            lines = read_text(path).splitlines()
            return {str(class_id): name.strip() for class_id, name in enumerate(lines)}
    return {}


def _convert_to_config(path: Path, content: dict[str, Any]) -> YoloConfig:
    names = content.get("names")
    if isinstance(names, list):
        names = dict(enumerate(names))
    elif isinstance(names, str):
        names = {0: names}
    elif not isinstance(names, dict):
        names = {}
    class_names = {
        str(class_id): str(name).strip()
        for class_id, name in names.items()
        if isinstance(name, str | int)
    }

    match content.get("kpt_shape"):
        case None:
            keypoint_shape = None
        case [int(count), (2 | 3) as value_count] if count > 0:
            keypoint_shape = (int(count), int(value_count))
        case _:
            raise InputError(f"{path} has an invalid 'kpt_shape'", "write [COUNT, 2] or [COUNT, 3]")

    split_entries = {}
    for split in ("train", "val", "test"):
        value = content.get(split)
        entries = value if isinstance(value, list) else [value]
        split_entries[split] = [entry for entry in entries if entry and isinstance(entry, str)]
    return YoloConfig(
        path, class_names, keypoint_shape, split_entries, str(content.get("path") or "")
    )
