"""Kinds of option, and those that two commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

# Each reader says itself what is wrong with a path, and what to do.
PATH = click.Path(path_type=Path, readable=False)

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def path_option(*names: str, metavar: str, text: str, **more: Any) -> Decorator:
    return click.option(*names, type=PATH, metavar=metavar, help=text, **more)


def repeated(*names: str, metavar: str, text: str, **more: Any) -> Decorator:
    return click.option(*names, multiple=True, metavar=metavar, help=f"{text} May be repeated.", **more)


config = path_option("--config", "--waivers", metavar="TOML", text="Waivers, and tolerances for metrics.")
metric_globs = repeated("--metric", "metric_globs", metavar="GLOB", text="Take only these metrics.")
overrides = repeated("--set", "overrides", metavar="KEY=VALUE", text="Change a recipe's key.")
