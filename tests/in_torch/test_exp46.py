import ml_dtypes
import numpy as np
import nvfp4
import pytest
import torch
from linear import Linear


def by_rows(matrix, *how):
    return nvfp4.quantize(matrix, "rows", *how)


def by_tiles(matrix, *how):
    return nvfp4.quantize(matrix, "tiles", *how)


def by_rotated_columns(matrix, *how):
    return nvfp4.quantize(matrix, "rotated columns", *how)


def test_elements_round_as_ml_dtypes_does():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert nvfp4.round_e2m1(ties).tolist() == [0, 1, 1, 2, 2, 4, 4]
    values = torch.cat(
        [torch.arange(-8, 8, 1 / 1024), ties.nextafter(ties * 2), ties.nextafter(-ties)]
    )
    theirs = values.numpy().astype(ml_dtypes.float4_e2m1fn)
    ours = nvfp4.round_e2m1(values)
    assert np.array_equal(ours, theirs.astype(np.float32))
    codes = theirs.view(np.uint8)
    assert np.array_equal(nvfp4.pack(ours), codes[0::2] + 16 * codes[1::2])
    assert nvfp4.pack(torch.tensor([1.0, 2, 3, 4])).tolist() == [0x42, 0x65]


def test_scales_round_as_ml_dtypes_does():
    exact = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    ties = (exact[1:] + exact[:-1]) / 2
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 500)])
    theirs = values.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    assert np.array_equal(nvfp4.round_e4m3(torch.from_numpy(values)), theirs)


@pytest.mark.parametrize(
    ("block", "largest", "scale", "elements"),
    [
        ([10, 20, 30, 40], 1536, 10, [1, 2, 3, 4]),
        ([15, 30, 120, 180], 1536, 30, [0.5, 1, 4, 6]),
        ([10, 20, 30, 40], 40, 384, [1, 2, 3, 4]),
        ([0, 0, 0, 6], 6, 256, [0, 0, 0, 6]),
    ],
)
def test_the_choice_between_four_and_six(block, largest, scale, elements):
    found = by_rows(padded(block, largest), "mse")
    assert (found.scales[0].item(), found.elements[0, :4].tolist()) == (scale, elements)


@pytest.mark.parametrize(
    ("block", "rule", "largest", "scale", "elements", "error"),
    [
        # The largest values give a tensor scale of 1, or 40 / 1536 as with Four Over Six.
        ([10, 20, 30, 40], "static_6", 6 * 448, 6.5, [1.5, 3, 4, 6], 17.3125),
        ([15, 30, 120, 180], "static_4", 4 * 448, 44, [0.5, 0.5, 3, 4], 273),
        ([10, 20, 30, 40], "static_6", 70, 256, [1.5, 3, 4, 6], 11.111),
        ([0, 0, 0, 6], "static_4", 7, 384, [0, 0, 0, 4], 0),
    ],
)
def test_the_candidates_that_lose(block, rule, largest, scale, elements, error):
    matrix = padded(block, largest)
    found = by_rows(matrix, rule)
    assert (found.scales[0].item(), found.elements[0, :4].tolist()) == (scale, elements)
    assert (found.decoded - matrix)[0].square().sum().item() == pytest.approx(error, abs=1e-3)


def padded(block, largest):
    matrix = torch.zeros(2, 16)
    matrix[0, :4], matrix[1, 0] = torch.tensor(block), largest
    return matrix


def test_a_million_normals():
    torch.manual_seed(0)
    values = torch.randn(62_500, 16)
    found = {rule: by_rows(values, rule) for rule in ("static_6", "mse", "mae", "abs_max")}
    apart = {rule: (one.decoded - values).abs() for rule, one in found.items()}
    assert apart["static_6"].square().mean() == pytest.approx(0.0090, abs=1e-4)
    assert apart["mse"].square().mean() == pytest.approx(0.0076, abs=1e-4)
    assert (found["mse"].elements.abs().amax(1) == 4).float().mean() == pytest.approx(
        0.45, abs=0.01
    )
    assert apart["mae"].mean() < apart["mse"].mean()
    assert apart["abs_max"].amax(1).mean() < apart["mse"].amax(1).mean()


def test_zeros_stay_zeros_and_nan_is_not_hidden():
    assert not by_rows(torch.zeros(2, 16), "mse").decoded.any()
    assert not by_rows(padded([1e-6] * 4, 1e6), "mse").decoded[0].any()
    assert by_rows(padded([1] * 4, torch.nan), "mse").decoded.isnan().any()


def test_stochastic_rounding_is_unbiased_and_independent():
    block = torch.tensor(
        [6, 0.1, -0.3, 0.5, 0.7, 1.2, -1.9, 2.1, 2.5, -2.9, 3.3, 4.1, 5, -5.9, 0, 1]
    )
    draws, others = (
        by_rows(
            block.repeat(100_000, 1), "static_6", torch.tensor(seeds, dtype=torch.int32)
        ).decoded
        for seeds in ([1, 2], [3, 4])
    )
    errors = draws.double() - block
    assert (errors.mean(0).abs() <= 4 * errors.std(0) / 100_000**0.5 + 1e-5).all()
    assert draws[:, 12].unique().tolist() == pytest.approx([4, 6])
    pairs = torch.stack([draws[1:, 12], draws[:-1, 12], draws[1:, 8], others[1:, 12]])
    assert (pairs.corrcoef() - torch.eye(4)).abs().max() < 0.015


def test_the_hadamard_matrix():
    sylvester = torch.ones(1, 1)
    for _ in range(4):
        sylvester = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), sylvester)
    signs = torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
    assert torch.equal(nvfp4.hadamard("cpu"), signs[:, None] * sylvester / 4)


def test_a_weight_and_its_transpose_are_quantized_alike():
    weight = torch.randn(32, 48, generator=torch.Generator().manual_seed(0))
    straight, turned = (by_tiles(w, "mse").decoded.reshape(w.shape) for w in (weight, weight.T))
    assert torch.equal(straight, turned.T)


@pytest.mark.parametrize("rule", ["static_6", "mse"])
def test_the_three_products_follow_the_recipe(rule):
    torch.manual_seed(0)
    layer = Linear(32, 48, rule, False)
    inputs, gradient = (
        torch.randn(64, 32, requires_grad=True),
        torch.randn(64, 48).bfloat16().float(),
    )
    torch.manual_seed(1)
    seeds = torch.randint(2**31 - 1, (2, 2), dtype=torch.int32)
    torch.manual_seed(1)
    outputs = layer(inputs)
    outputs.backward(gradient)

    def rows(matrix, seeds=None):
        return by_rows(matrix, rule, seeds).decoded.reshape(matrix.shape)

    def rotated(matrix):
        return (matrix.T.reshape(-1, 16) @ nvfp4.hadamard("cpu")).reshape(matrix.T.shape)

    weight = by_tiles(layer.weight, rule).decoded.reshape(48, 32)
    left = by_rotated_columns(gradient, rule, seeds[1]).decoded.reshape(64, 48).T
    found = [outputs, inputs.grad, layer.weight.grad]
    wanted = [
        rows(inputs) @ weight.T,
        rows(gradient, seeds[0]) @ weight,
        left @ rows(rotated(inputs)).T,
    ]
    exact = [inputs @ layer.weight.T, gradient @ layer.weight, gradient.T @ inputs]
    for ours, recipe, unquantized in zip(found, wanted, exact, strict=True):
        assert torch.equal(ours, ours.bfloat16().float())
        assert torch.allclose(ours, recipe, rtol=2**-8, atol=1e-5)
        assert 0.05 < (ours - unquantized).norm() / unquantized.norm() < 0.25


def test_compiled_gives_the_same_numbers(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.manual_seed(0)
    layer, inputs = Linear(32, 48, "mse", False), torch.randn(64, 32, requires_grad=True)
    options = {"fallback_random": True, "emulate_precision_casts": True}
    results = []
    for call in (layer, torch.compile(layer, fullgraph=True, options=options)):
        torch.manual_seed(1)
        outputs = call(inputs)
        results.append(
            [outputs, *torch.autograd.grad(outputs.square().sum(), [inputs, layer.weight])]
        )
    for eager, compiled in zip(*results, strict=True):
        assert torch.equal(eager, compiled)
