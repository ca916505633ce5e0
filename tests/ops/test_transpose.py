import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperacc.hardware import native
from hyperacc.ops.layers import transpose

LAYOUTS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.skipif(not native.is_tuned(), reason="needs AVX2")
@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    shape=st.tuples(st.integers(0, 3), st.integers(1, 140), st.integers(1, 13), st.integers(1, 13)),
    layouts=st.permutations(LAYOUTS),
)
def test_the_kernel_keeps_every_bit_property(shape, layouts):
    bits = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, generator=torch.manual_seed(0))
    source = bits.view(torch.float32).contiguous(memory_format=layouts[0])
    target = torch.empty(shape, memory_format=layouts[1])
    assert transpose.copy_image(target, source) is target
    assert torch.equal(target.view(torch.int32), bits)
    assert target._version == 0  # torch's copy would have raised it


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_strides_and_dtypes_are_copied_too(dtype):
    whole = torch.randn(2, 6, 4, 10).to(dtype)
    for source in (whole, whole[..., ::2], whole[:, :1].expand(2, 6, 4, 10)):
        target = torch.empty_like(source, memory_format=torch.channels_last)
        assert torch.equal(transpose.copy_image(target, source), source)
