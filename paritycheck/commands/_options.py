"""Options that `compare` and `record` share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigOption = Annotated[
    Path | None, typer.Option("--config", "--waivers", metavar="TOML", help="Waivers, and tolerances for metrics.")
]
MetricOption = Annotated[
    list[str] | None, typer.Option("--metric", metavar="GLOB", help="Take only these metrics. Can be repeated.")
]
