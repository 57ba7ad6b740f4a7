"""Samples from a Zarr store that is laid out like ERA5."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import pinfold as pf

SURFACE = ("2m_temperature", "mean_sea_level_pressure", "surface_pressure")
ALOFT = (
    "temperature",
    "geopotential",
    "u_component_of_wind",
    "v_component_of_wind",
    "relative_humidity",
)
LEVELS = (100, 500, 1000)
CHANNELS = len(SURFACE) + len(ALOFT) * len(LEVELS)
LEAD = 6
"""In steps of the store's time axis."""
_STATES_FOR_STATISTICS = 16


class States:
    """The states of a period, given as FIRST/LAST. Nothing is read until it is asked for."""

    def __init__(self, path: str, period: str, rows: int, columns: int) -> None:
        import xarray

        store = xarray.open_zarr(path, chunks=None, consolidated=False)
        needed = (*SURFACE, *ALOFT, "time", "level", "latitude", "longitude")
        if absent := [name for name in needed if name not in store.variables]:
            raise pf.InputError(
                f"{path} lacks {', '.join(absent)}. Rename them to ERA5's long names."
            )
        if levels := sorted(set(LEVELS) - set(store.level.values.tolist())):
            raise pf.InputError(f"{path} lacks the level {levels[0]}. It needs {LEVELS}, in hPa.")
        found = store.sizes["latitude"], store.sizes["longitude"]
        # A grid with both poles has one row more than patches can tile.
        if found not in ((rows, columns), (rows + 1, columns)):
            raise pf.InputError(
                f"{path} has a grid of {found[0]} x {found[1]}, not {rows} x {columns}. Regrid it, "
                "or set torch.options.rows and torch.options.columns."
            )
        chosen = store[[*SURFACE, *ALOFT]].sel(time=slice(*period.split("/")), level=list(LEVELS))
        self._store = chosen.isel(latitude=slice(rows))
        self._path, self.times = path, chosen.time.values
        if len(self.times) <= LEAD:
            raise pf.InputError(
                f"{path} has {len(self.times)} states in {period}, and a sample spans {LEAD + 1}. "
                "Change torch.options.train_period or torch.options.validation_period."
            )
        if len(set(np.diff(self.times))) > 1:
            raise pf.InputError(f"{path} has gaps in {period}. Choose a period that has none.")

    def read(self, indices: list[int]) -> Any:
        """Time x channel x latitude x longitude."""
        fields = (
            self._store.isel(time=indices).load().transpose("time", ..., "latitude", "longitude")
        )
        channels = [fields[name].values[:, None] for name in SURFACE]
        channels += [fields[name].values for name in ALOFT]
        states = np.concatenate(channels, axis=1, dtype=np.float32)
        if not np.isfinite(states).all():
            raise pf.InputError(
                f"{self._path} has missing values at {self.times[indices]}. Fill them."
            )
        return states

    def statistics(self) -> tuple[Any, Any]:
        """Each channel's mean and deviation, over a few states that are spread over the period."""
        spread = np.linspace(0, len(self.times) - 1, _STATES_FOR_STATISTICS).astype(int)
        states = self.read(sorted(set(spread.tolist())))
        mean, deviation = (
            f((0, 2, 3), np.float64)[:, None, None] for f in (states.mean, states.std)
        )
        return mean.astype(np.float32), np.where(deviation > 0, deviation, 1).astype(np.float32)


class Samples(Sequence[dict[str, Any]]):
    def __init__(self, states: States, statistics: tuple[Any, Any]) -> None:
        self._states = states
        self._mean, self._deviation = statistics

    def __len__(self) -> int:
        return len(self._states.times) - LEAD

    def __getitem__(self, index: Any) -> Any:
        state, target = (self._states.read([index, index + LEAD]) - self._mean) / self._deviation
        return {"state": state, "target": target}
