"""What npujax assumes of torch's private calls. A failure here names the assumption that a release broke."""

import gc
import weakref

import torch

from npujax.backend import private, schema
from npujax.dispatch import infer
from npujax.tensor.storage import storage_of

aten = torch.ops.aten


def test_a_tensor_can_sit_on_a_made_up_address():
    tensor = private.tensor_on(
        private.storage_at(1 << 59, torch.device("npu:0"), 24), torch.int32, [2], [2], 1
    )
    assert (tensor.data_ptr(), tensor.stride(), tensor.is_npu) == ((1 << 59) + 4, (2,), True)


def test_a_storage_attribute_lives_exactly_as_long_as_the_storage():
    view = torch.ones(4).npu()[1:].detach()
    gc.collect()
    alive = weakref.ref(storage_of(view))
    del view
    assert alive() is None


def test_structured_kernels_infer_without_recording():
    from npujax.runtime.recorder import recorder

    x = torch.ones(2, 3, dtype=torch.int32).npu().t()
    length = recorder.trace.length
    result = infer.results(aten.add.Tensor, (x, 0.5), {})
    assert (result.dtype, result.stride(), recorder.trace.length) == (torch.float32, (1, 3), length)


def test_schemas_lead_from_mutating_ops_to_functional_ones():
    assert schema.functional_of(aten.add_.Tensor) is aten.add.Tensor
    assert schema.functional_of(aten.max.dim_max) is aten.max.dim
    assert schema.functional_of(aten.arange.start_out) is aten.arange.start_step
    assert schema.functional_of(aten.normal_.default) is aten.normal_functional.default
    assert schema.is_implicit(aten.linear.default) and not schema.is_implicit(aten.addmm.default)


def test_decompositions_are_found():
    assert callable(private.torch_decomposition(aten.silu.default))
