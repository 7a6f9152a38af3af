"""The papers' settings for each of their datasets, as overrides of the default `Settings`."""

from typing import Any

from psgcnet.errors import ParameterError

# Neither paper gives its number of epochs.
_COMMON_SETTINGS: dict[str, Any] = {
    "backbone": "vgg19",
    "context": 0,
    "epochs": 1000,
    "validations": 200,
    "scale": 1.0,
    "zoom": 1.0,
    "around_points": 0.0,
    "colour": 0.0,
    "turns": False,
    "sigma": 8.0,
    "margin": 0.15,
    "batch": 1,
    "learning_rate": 1e-5,
    "weight_decay": 0.0,
    "schedule": "constant",
    "freeze": 1.0,
    "calibrate": False,
    "average": False,
    "precision": "fp32",
}
_PSGCNET = _COMMON_SETTINGS | {"count_weight": 0.1}
_BAYESIAN = _COMMON_SETTINGS | {"count_weight": 0.0, "psm": False, "gcm": False}

_CROWD_DATASETS: dict[str, dict[str, Any]] = {
    "shanghaitech-a": {"crop": 256},
    "shanghaitech-b": {"crop": 512},
    "ucf-qnrf": {"crop": 512, "short_side": 2048},
    "ucf-cc-50": {"crop": 256},
}
_AERIAL_DATASETS: dict[str, dict[str, Any]] = {
    "rsoc-building": {"crop": 256},
    "rsoc-small-vehicle": {"crop": 512},
    "rsoc-large-vehicle": {"crop": 512},
    "rsoc-ship": {"crop": 512},
    "carpk": {"crop": 512},
    "pucpr": {"crop": 512},
    "dronecrowd": {"crop": 512},
}

RECIPES = {
    "default": {},
    **{
        f"psgcnet-{name}": _PSGCNET | overrides
        for name, overrides in (_AERIAL_DATASETS | _CROWD_DATASETS).items()
    },
    **{f"bayesian-{name}": _BAYESIAN | overrides for name, overrides in _CROWD_DATASETS.items()},
}


def get_recipe(name: str) -> dict[str, Any]:
    if name not in RECIPES:
        raise ParameterError(f"unknown `recipe` {name!r}", f"use one of {', '.join(RECIPES)}")
    return RECIPES[name]
