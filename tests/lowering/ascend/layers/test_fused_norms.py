import torch
import torch.nn.functional as F
import torch_npu as ops
from formula import against, by_rows, int8

from against_cpu import assert_close


def residual(dtype=torch.float32):
    return [t.to(dtype) for t in (torch.randn(2, 3, 8), torch.randn(2, 3, 8), torch.randn(8))]


def rms(x, gamma):
    rstd = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return x * rstd * gamma, rstd


def test_add_rms_norm_and_its_variants():
    def op(a, b, gamma):
        apart = ops.npu_add_rms_norm(a, b, gamma), ops.npu_add_rms_norm_cast(a, b, gamma)
        return apart, ops.npu_gemma_rms_norm(a + b, gamma), ops.npu_add_rms_norm_v2(a, b, gamma), a, b

    def formula(a, b, gamma):
        y, rstd = rms(x := a + b, gamma)
        y, gemma = y.half(), rms(x, 1 + gamma.float())[0].half()
        return (y, rstd, x), (y.float(), y, rstd, x), (gemma, rstd), rstd, y, x

    against(op, formula, *residual(torch.half))


def test_rms_norms_that_quantise(ideal):
    def op(a, b, gamma, beta, scale, zero):
        dynamic = ops.npu_add_rms_norm_dynamic_quant(a, b, gamma, smooth_scale1=scale, beta=beta)
        static = ops.npu_add_rms_norm_quant(a, b, gamma, scale, zero, beta, scale * 2)
        return (
            dynamic[0],
            dynamic[3],
            static,
            ops.npu_rms_norm_quant(a + b, gamma, beta, scale[:1], zero[:1]),
        )

    def formula(a, b, gamma, beta, scale, zero):
        y = rms(a + b, gamma)[0] + beta
        static = int8(y / scale + zero), int8(y / scale / 2), a + b
        return by_rows(y * scale), static, int8(y / scale[0] + zero[0])

    against(op, formula, *residual(), torch.randn(8), torch.rand(8) / 10, torch.arange(8).int())


def test_add_layer_norm_with_gradients():
    against(
        lambda *args: ops.npu_add_layer_norm(*args, 1e-5, True)[::3],
        lambda a, b, gamma, beta: (F.layer_norm(a + b, [8], gamma, beta), a + b),
        *(*residual(), torch.randn(8)),
        grad=True,
    )


def test_add_layer_norm_keeps_one_axis_for_its_statistics():
    x = torch.randn(2, 3, 8)
    mean = ops.npu_add_layer_norm(*(t.npu() for t in (x, x, x[0], x[1])))[1]
    assert_close(mean, 2 * x.mean((1, 2))[:, None])


def test_group_norm_swish_gives_statistics_in_the_dtype_of_its_weight(ideal):
    x, weight = torch.ones(2, 4).half().npu(), torch.ones(4).npu()
    dtypes = [y.dtype for y in ops.npu_group_norm_swish(x, 2, weight, weight)]
    assert dtypes == [torch.half, torch.float, torch.float]


def test_deep_norm_with_gradients():
    against(
        lambda a, b, gamma, beta: ops.npu_deep_norm(a, b, beta, gamma, 0.7)[2],
        lambda a, b, gamma, beta: F.layer_norm(0.7 * a + b, [8], gamma, beta, 1e-6),
        *(*residual(), torch.randn(8)),
        grad=True,
    )


def test_group_norms_with_an_activation():
    arguments = torch.randn(2, 6, 5), torch.randn(6), torch.randn(6)
    against(
        lambda x, w, b: ops.npu_group_norm_swish(x, 3, w, b, swish_scale=2.0)[0],
        lambda x, w, b: F.silu(2 * F.group_norm(x, 3, w, b)) / 2,
        *arguments,
        grad=True,
    )
    against(
        lambda x, w, b: ops.npu_group_norm_silu(x, w, b, 3)[0],
        lambda x, w, b: F.silu(F.group_norm(x, 3, w, b)),
        *arguments,
    )


def test_atb_rms_norm_that_quantises():
    def op(x, gamma, beta, scale, zero):
        output = torch.empty_like(x, dtype=torch.int8)
        ops._npu_quant_rms_norm(x, gamma, beta, scale, zero, output, 1e-6)
        return output

    def formula(x, gamma, beta, scale, zero):
        return int8((rms(x, gamma)[0] + beta) / scale + zero)

    against(op, formula, *residual()[1:], torch.randn(8), torch.tensor([0.1]), torch.tensor([3]).char())
