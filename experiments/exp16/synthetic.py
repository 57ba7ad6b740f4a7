"""Synthetic weather in ERA5's layout. It is not real: waves drift east, and every field mixes them.

Run: uv run synthetic.py FOLDER [--rows 180] [--columns 360] [--hours 720]
"""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
from weather import ALOFT, LEVELS, SURFACE

# A typical value and its spread, in ERA5's units: at the surface, then at each level.
_CLIMATE = {
    "2m_temperature": [(288, 15)],
    "mean_sea_level_pressure": [(101_300, 1100)],
    "surface_pressure": [(98_500, 1500)],
    "temperature": [(205, 11), (258, 11), (288, 13)],
    "geopotential": [(159_000, 4500), (55_400, 2800), (900, 900)],
    "u_component_of_wind": [(11, 14), (7, 12), (0, 6)],
    "v_component_of_wind": [(0, 7), (0, 9), (0, 5)],
    "relative_humidity": [(35, 8), (50, 12), (70, 7)],
}
_PATTERNS, _WAVES, _NOISE = 3, 24, 0.05
_HOURS_AROUND_THE_EARTH = 120


def write_weather(folder: Path, rows: int, columns: int, hours: int) -> None:
    """An hour at a time, from 2004-01-01 on, in chunks of one state."""
    import xarray

    draws = np.random.default_rng(0)
    shape = (_PATTERNS, _WAVES, 1, 1)
    east, north = draws.integers(1, 5, shape), draws.uniform(-4, 4, shape)
    phase, speed = draws.uniform(0, 2 * np.pi, shape), draws.uniform(0.8, 1.2, shape)
    mixes = {name: draws.normal(size=(len(one), _PATTERNS)) for name, one in _CLIMATE.items()}
    grid: dict[str, Any] = {
        "level": list(LEVELS),
        "latitude": 90 - (np.arange(rows) + 0.5) * 180 / rows,
        "longitude": np.arange(columns) * 360 / columns,
    }
    still = (
        phase + north * np.radians(grid["latitude"])[:, None] + east * np.radians(grid["longitude"])
    )

    def field(name: str, patterns: Any) -> Any:
        mix = mixes[name] / np.linalg.norm(mixes[name], axis=1, keepdims=True)
        values = np.einsum("lp,tpyx->tlyx", mix, patterns)
        values += _NOISE * draws.normal(size=values.shape)
        mean, spread = np.array(_CLIMATE[name]).T[..., None, None]
        # Coarse, so that the last bit of a sine cannot change the files, and with them a run's id.
        return (mean + spread * np.round(values * 128) / 128).astype(np.float32)

    at_once = max(1, 2**20 // (rows * columns))
    for start in range(0, hours, at_once):
        times = np.arange(start, min(hours, start + at_once))
        turns = 2 * np.pi * times / _HOURS_AROUND_THE_EARTH
        patterns = np.stack([np.sin(still - east * speed * turn).sum(1) for turn in turns])
        patterns *= math.sqrt(2 / _WAVES)
        plane = ("latitude", "longitude")
        fields: dict[str, Any] = {n: (("time", *plane), field(n, patterns)[:, 0]) for n in SURFACE}
        fields |= {n: (("time", "level", *plane), field(n, patterns)) for n in ALOFT}
        part = xarray.Dataset(
            fields,
            grid | {"time": np.datetime64("2004-01-01T00", "ns") + times.astype("timedelta64[h]")},
            {"title": "Synthetic weather. Not observed, and not ERA5."},
        )
        encoding: dict[str, Any] = {name: {"chunks": (1, *part[name].shape[1:])} for name in fields}
        encoding["time"] = {"units": "hours since 2004-01-01"}
        how: dict[str, Any] = {"append_dim": "time"} if start else {"encoding": encoding}
        part.to_zarr(folder, consolidated=False, **how)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for option, default in {"rows": 180, "columns": 360, "hours": 720}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    given = parser.parse_args()
    if given.folder.exists() or min(given.rows, given.columns, given.hours) < 1:
        parser.error("give a folder that does not exist yet, and sizes of at least 1")
    write_weather(given.folder, given.rows, given.columns, given.hours)
