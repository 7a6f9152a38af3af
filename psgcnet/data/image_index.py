"""Resolving the image names in label files to image paths."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from psgcnet.errors import InputError
from psgcnet.media.files import normalize_name, walk_files
from psgcnet.media.images import SUFFIXES, is_image
from psgcnet.output_directory import is_unmodified_output

_IMAGE_DIRECTORY_PATTERN = re.compile(
    r"(images?|imgs?|pictures|photos|sequences|(train|val|test).*)", re.IGNORECASE
)
# These names identify an output even if it was copied without its record.
_OUTPUT_SUFFIXES = (".overlay.jpg", ".plot.png", ".density.tif", ".points.jpg", ".entropy.png")
_MAX_SCORED_CANDIDATES = 16

type _CandidateIndex = dict[Hashable, list[Path]]


def is_dataset_image(path: Path) -> bool:
    """Return false for the overlays, plots and density maps that psgcnet writes."""
    is_named_as_output = path.name.endswith(_OUTPUT_SUFFIXES)
    return is_image(path) and not is_named_as_output and not is_unmodified_output(path)


def find_images_near(label_path: Path) -> list[Path]:
    """Return the images below a label file's directory, or else in nearby image directories."""
    if image_paths := _list_images(label_path.parent):
        return image_paths
    for relative_path in ("..", "../.."):
        ancestor = Path(os.path.normpath(label_path.parent / relative_path))
        for directory in sorted(ancestor.iterdir()):
            if _IMAGE_DIRECTORY_PATTERN.fullmatch(directory.name):
                image_paths += _list_images(directory)
        if image_paths:
            break
    return image_paths


class ImageIndex:
    """Image paths by stem and directory name, ignoring letter case and Unicode normalization."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = list(paths)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_parent: dict[Path, list[Path]] = defaultdict(list)
        self._by_directory: dict[str, list[Path]] = defaultdict(list)
        self._by_directory_and_stem: dict[tuple[str, str], list[Path]] = defaultdict(list)
        self._indices_by_candidates: dict[int, _CandidateIndex] = {}
        for path in self.paths:
            directory_name = normalize_name(path.parent.name)
            stem = normalize_name(path.stem)
            self._by_stem[stem].append(path)
            self._by_parent[path.parent].append(path)
            self._by_directory[directory_name].append(path)
            self._by_directory_and_stem[directory_name, stem].append(path)

    def list_stem(self, stem: str) -> list[Path]:
        return self._by_stem.get(normalize_name(stem), [])

    def list_directory(self, directory_name: str) -> list[Path]:
        return self._by_directory.get(normalize_name(directory_name), [])

    def find_sequence(self, directory: str, label_path: Path) -> list[Path]:
        """Return the images in `directory`, which is a name or a path relative to an ancestor."""
        sibling = label_path.parent.parent / PurePosixPath(directory).name
        if "/" in directory and sibling in self._by_parent:
            return self._by_parent[sibling]
        parents = {path.parent for path in self.list_directory(directory)}
        if not parents:
            return []
        reference = PurePosixPath(normalize_name(directory), "frame")
        first_images = sorted(self._by_parent[parent][0] for parent in parents)
        return self._by_parent[_select_best(first_images, directory, reference, label_path).parent]

    def find_image(self, name: str, label_path: Path) -> Path | None:
        """Resolve `name`, a stem or a POSIX or Windows path that occurs in `label_path`."""
        reference = PurePosixPath(normalize_name(name.strip().replace("\\", "/")))
        candidates = self._list_candidates(reference, label_path)
        if not candidates:
            return None
        if len(candidates) > _MAX_SCORED_CANDIDATES:
            candidates = self._narrow_candidates(candidates, name, reference, label_path)
        return _select_best(candidates, name, reference, label_path)

    def _narrow_candidates(
        self, candidates: list[Path], name: str, reference: PurePosixPath, label_path: Path
    ) -> list[Path]:
        """Keep the images that share a rare path feature with the label file or the reference.

        Scoring all candidates for every label file would take quadratic time.
        """
        if id(candidates) not in self._indices_by_candidates:
            index: _CandidateIndex = defaultdict(list)
            for path in candidates:
                for feature in set(_list_path_features(_normalize_parts(path.parent))):
                    index[feature].append(path)
            self._indices_by_candidates[id(candidates)] = index
        index = self._indices_by_candidates[id(candidates)]

        features = [
            *_list_path_features(_normalize_parts(label_path.parent)),
            *_list_path_features(reference.parent.parts),
            *_split_words(label_path.stem),
        ]
        postings = (index.get(feature, []) for feature in features)
        narrowed = {
            path for paths in postings if len(paths) <= _MAX_SCORED_CANDIDATES for path in paths
        }
        if not narrowed:
            raise _create_ambiguity_error(name, candidates[0], candidates[1], label_path)
        return sorted(narrowed)

    def _list_candidates(self, reference: PurePosixPath, label_path: Path) -> list[Path]:
        stem = reference.stem if reference.suffix in SUFFIXES else reference.name
        directory_name = reference.parent.name or normalize_name(label_path.parent.name)
        if candidates := self._by_directory_and_stem.get((directory_name, stem)):
            return candidates
        # If the reference names an existing directory, an image in another one is not a match.
        if reference.parent.name and directory_name in self._by_directory:
            return []
        return self._by_stem.get(stem, [])


def _list_images(directory: Path) -> list[Path]:
    return [path for path in walk_files(directory) if is_dataset_image(path)]


def _list_path_features(parts: tuple[str, ...]) -> Iterator[Hashable]:
    """Yield each directory name, each trailing path, and each leading path, also with the depth."""
    yield from parts
    for index in range(len(parts)):
        yield "trailing", parts[index:]
        yield "leading", parts[: index + 1]
    for index in range(len(parts) + 1):
        yield "leading", parts[:index], len(parts)


def _select_best(
    candidates: list[Path], name: str, reference: PurePosixPath, label_path: Path
) -> Path:
    if len(candidates) == 1:
        return candidates[0]
    scores = {path: _score_candidate(path, name, reference, label_path) for path in candidates}
    second_best, best = sorted(candidates, key=scores.__getitem__)[-2:]
    if scores[second_best] == scores[best]:
        raise _create_ambiguity_error(name, second_best, best, label_path)
    return best


def _create_ambiguity_error(name: str, first: Path, second: Path, label_path: Path) -> InputError:
    cause = f"the image name {name!r} matches both {first} and {second}"
    return InputError(cause, "rename or move one", path=label_path)


def _normalize_parts(directory: Path) -> tuple[str, ...]:
    return tuple(map(normalize_name, directory.parts))


def _split_words(stem: str) -> list[str]:
    return [normalize_name(stem), *re.split(r"[\W_]", normalize_name(stem))]


def _score_candidate(
    image_path: Path, name: str, reference: PurePosixPath, label_path: Path
) -> tuple[int, ...]:
    """Return a sort key that is highest for the image that `name` most likely refers to."""
    image_parts = _normalize_parts(image_path.parent)
    label_parts = _normalize_parts(label_path.parent)
    label_words = {*label_parts, *_split_words(label_path.stem)}

    reference_overlap = _count_common_prefix(image_parts[::-1], reference.parent.parts[::-1])
    label_prefix_overlap = _count_common_prefix(image_parts, label_parts)
    label_suffix_overlap = _count_common_prefix(image_parts[::-1], label_parts[::-1])
    has_same_suffix = image_path.suffix.lower() == reference.suffix
    has_same_case = image_path.stem in name
    depth_difference = abs(len(image_parts) - len(label_parts))
    return (
        reference_overlap,
        label_prefix_overlap + label_suffix_overlap,
        len(label_words.intersection(image_parts)),
        has_same_suffix,
        has_same_case,
        -depth_difference,
    )


def _count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    for index, (first_part, second_part) in enumerate(zip(first, second, strict=False)):
        if first_part != second_part:
            return index
    return min(len(first), len(second))
