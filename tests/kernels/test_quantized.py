"""int8 and int4 weights: their values against the gguf package's, and the kernels against fp64."""

import gguf
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tpcomm._C.replay import CallList
from tpcomm.kernels import Norm, Weight, definitions, linear, norm_linear, quantized

GGML = {"int8": gguf.GGMLQuantizationType.Q8_0, "int4": gguf.GGMLQuantizationType.Q4_0}
pytestmark = pytest.mark.parametrize("format", quantized.FORMATS)


def by_gguf(matrix, format):
    stored = gguf.quants.quantize(matrix.float().numpy(), GGML[format])
    return torch.from_numpy(gguf.quants.dequantize(stored, GGML[format]))


def stored(matrix, format):
    return Weight(quantized.quantize(matrix, format), format)


@pytest.mark.parametrize("shape", [(1, 32), (16, 64), (37, 96), (300, 2048)])
def test_the_values_are_ggmls(format, dtype, shape):
    matrix = (torch.randn(shape) * torch.logspace(-6, 2, shape[0]).unsqueeze(1)).to(dtype)
    matrix[0, :32] = 0
    weight, index = stored(matrix, format), torch.randint(shape[0], (3, 7))
    assert torch.equal(weight.matrix(torch.float32), by_gguf(matrix, format))
    assert torch.equal(weight.rows(index, dtype), by_gguf(matrix, format)[index].to(dtype))


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.sampled_from([1, 2, 5, 7, 16, 17, 97, 200]),
    n=st.sampled_from([1, 15, 16, 33, 80, 130]),
    k=st.sampled_from([32, 96, 1056]),
    threads=st.sampled_from([1, 3]),
)
def test_the_kernel_is_exact_for_activations_that_int8_holds(format, isa, rows, n, k, threads):
    x = torch.randint(-127, 128, (rows, k // 32, 32)).float()
    x[..., 5] = 127
    x = (x * 2.0 ** torch.randint(-9, -4, (rows, k // 32, 1))).flatten(1)
    matrix, bias = torch.randn(n, k) / k**0.5, torch.randn(n)
    torch.set_num_threads(threads)
    out = linear(x, stored(matrix, format), bias)
    expected = x.double() @ by_gguf(matrix, format).double().T + bias
    assert_close(out.double(), expected, rtol=1e-5, atol=1e-5)
    assert torch.equal(out[-1:], linear(x[-1:], stored(matrix, format), bias))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_integers_do_not_saturate(format, isa, sign):
    matrix, x = torch.full((16, 64), 1.0), torch.full((3, 64), float(sign))
    matrix[:, ::32] = -1.001  # so that in int4 the others get the highest code
    assert_close(linear(x, stored(matrix, format)), x @ by_gguf(matrix, format).T)


@pytest.mark.parametrize("rows", [1, 40])
def test_norm_linear_is_near_its_definition(format, isa, dtype, rows):
    x, norm = torch.randn(rows, 256).to(dtype), Norm((torch.rand(256) + 0.5).to(dtype), 1e-5)
    weight = stored(torch.randn(70, 256) / 16, format)
    expected = definitions.norm_linear(
        x.double(), Norm(norm.weight.double(), 1e-5), weight, None, True
    )
    error = norm_linear(x, norm, weight, None, True).double() - expected
    assert error.norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_an_activation_that_is_not_finite_shows_in_its_own_row(format, isa, value):
    x = torch.randn(3, 64)
    x[1, 40], x[2] = value, 1e-40
    out = linear(x, stored(torch.randn(20, 64), format))
    assert out.isnan().sum(1).tolist() == [0, 20, 0]


def test_the_native_embedding_gives_the_rows(format, isa, dtype):
    matrix, ids, calls = torch.randn(37, 64), torch.arange(45), CallList()
    out = torch.ones(45, 64, dtype=dtype)
    assert calls.embedding(ids, stored(matrix, format), 5, 45, out) and calls.run(1)
    assert torch.equal(
        out, torch.nn.functional.pad(by_gguf(matrix, format), (0, 0, 5, 3)).to(dtype)
    )


def test_what_does_not_fit_is_refused(format):
    with pytest.raises(ValueError, match="not finite, or are too large"):
        quantized.quantize(torch.full((1, 32), 1e8), format)
    with pytest.raises(ValueError, match="does not fit the weight"):
        linear(torch.ones(1, 64), stored(torch.ones(4, 32), format))
