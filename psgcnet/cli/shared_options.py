"""The options that several counting commands take."""

from pathlib import Path
from typing import Annotated

import typer

ModelOption = Annotated[str, typer.Option(help="A file, or one of 'psgcnet models'.")]
RegionsOption = Annotated[
    Path | None, typer.Option(help="Named polygons: GeoJSON, a shapefile or a GeoPackage.")
]
ScaleOption = Annotated[
    float | None,
    typer.Option(metavar="FACTOR", help="Resize inputs by this factor, not by the model's."),
]
ResolutionOption = Annotated[
    float | None,
    typer.Option(metavar="METERS", help="The inputs' ground sample distance, in meters per pixel."),
]
