"""A DiT's constructor config, from which its class can be built again."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any


def config_of(model: Any) -> str:
    """JSON text, or nothing for a model that keeps no config. What JSON cannot hold is left out."""
    # diffusers keeps it under the first name, and its `__getattr__` warns.
    config = vars(model).get("_internal_dict", vars(model).get("config"))
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    elif dataclasses.is_dataclass(config) and not isinstance(config, type):
        config = {field.name: getattr(config, field.name, None) for field in dataclasses.fields(config)}
    if not isinstance(config, Mapping):
        return ""
    named = {name: value for name, value in config.items() if isinstance(name, str) and not name.startswith("_")}
    return json.dumps({name: value for name, value in named.items() if _fits_json(value)})


def _fits_json(value: object) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True
