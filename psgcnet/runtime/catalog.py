"""The catalog of the bundled models."""

import tomllib
from typing import Any

from psgcnet.runtime import BUNDLED_DIRECTORY, open_runner


def list_bundled_models() -> list[dict[str, Any]]:
    """Return each entry of models.toml, with the name, classes and scale of its model."""
    catalog = tomllib.loads((BUNDLED_DIRECTORY / "models.toml").read_text(encoding="utf-8"))
    records = []
    for name, entry in catalog.items():
        metadata = open_runner(name, "cpu").metadata
        records.append(
            {
                "name": name,
                "classes": list(metadata.classes),
                "scale": metadata.preprocessing.scale,
                "ground_resolution": metadata.preprocessing.ground_resolution,
                **entry,
            }
        )
    return records
