import numpy as np
import pytest
import torch
import xarray
from launch import runs
from synthetic import write_weather
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from weather import States

import pinfold as pf


@pytest.mark.parametrize(("size", "count"), [(0, 9_487_392), (1, 93_363_744), (2, 1_067_079_968)])
def test_the_built_models_have_the_published_sizes(size, count, monkeypatch):
    run = runs("full")[size]
    rates = torch.linspace(0, 0.1, run.model.layers)
    monkeypatch.setattr(torch, "linspace", lambda *_: rates)
    with torch.device("meta"):
        model = run.torch.load().build(run)
    assert sum(p.numel() for p in model.parameters()) == run.parameters == count
    spared = [n for n, p in model.named_parameters() if not run.torch.load().decays(n, p)]
    assert spared == ["channel_table", "position_table"]


def test_the_flops_behind_mfu_are_what_torch_counts():
    (run,) = runs("smoke")
    state = torch.zeros(1, 18, 16, 32)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run.torch.load().build(run)({"state": state, "target": state})["loss"].backward()
    assert run.flops_per_token * 32 == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_a_sample_is_a_state_and_the_one_six_hours_later(tmp_path):
    (run,) = runs("smoke")
    write_weather(tmp_path, **run.data.train.path.node.options)
    run = run.override({"data.train": tmp_path})
    samples, store = (
        run.torch.load().examples(run, "train"),
        xarray.open_zarr(run.data.train.path, consolidated=False),
    )
    assert "Synthetic" in store.title and len(samples) == 72 - 6
    assert np.array_equal(samples[0]["target"], samples[6]["state"])
    states = np.stack([samples[n]["state"] for n in range(0, 66, 5)])
    assert states.shape[1:] == (18, 16, 32) and states.dtype == np.float32
    assert (
        np.abs(states.mean((0, 2, 3))).max() < 0.1 and np.abs(states.std((0, 2, 3)) - 1).max() < 0.1
    )
    wind = store.u_component_of_wind.sel(level=500)[0].values.ravel()
    assert np.corrcoef(wind, samples[0]["state"][3 + 2 * 3 + 1].ravel())[0, 1] > 0.9999


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weather") / "store"
    write_weather(folder, 5, 8, 9)
    return xarray.open_zarr(folder, consolidated=False).load().drop_encoding()


def opened(data, folder, **options):
    data.to_zarr(folder / "store", consolidated=False, **options)
    return States(str(folder / "store"), "2004/2004", 4, 8)


def test_other_layouts_give_the_same_states(store, tmp_path):
    other = store.transpose("time", "level", "longitude", "latitude").sel(level=[1000, 500, 100])
    usual = opened(store, tmp_path / "a").read([0, 6])
    assert np.array_equal(opened(other, tmp_path / "b", zarr_format=2).read([0, 6]), usual)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.rename({"temperature": "t"}), "lacks temperature"),
        (lambda data: data.sel(level=[100, 500]), "lacks the level 1000"),
        (lambda data: data.isel(longitude=slice(4)), "grid of 5 x 4"),
        (lambda data: data.drop_isel(time=3), "has gaps"),
        (lambda data: data.isel(time=slice(6)), "a sample spans 7"),
        (lambda data: data.where(data.longitude > 0), "missing values"),
    ],
)
def test_a_store_that_does_not_suit_is_refused(store, tmp_path, change, message):
    with pytest.raises(pf.InputError, match=message):
        opened(change(store), tmp_path).read([0])
