"""PTX in the form that Triton writes it: scratch pointers at the end, and line numbers in Python files."""

import numpy as np
import pytest

import workbench as wb
from workbench.sim import Fault

DOUBLE = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry double(
    .param .u64 .ptr .global .align 1 x, .param .u64 .ptr .global .align 1 scratch,
    .param .u64 .ptr .global .align 1 more_scratch
) .reqntid 32 {
    .reg .b32 %r<3>;
    .reg .b64 %rd<3>;
    .loc 1 7 3
    ld.param.b64 %rd1, [x];
    mov.u32 %r1, %tid.x;
    mad.wide.u32 %rd2, %r1, 4, %rd1;
    .loc 2 300 1, function_name $L__info_string0, inlined_at 1 7 3
    ld.global.b32 { %r2 }, [ %rd2 + 0 ];
    add.f32 %r2, %r2, %r2;
    st.global.b32 [ %rd2 + 0 ], { %r2 };
    ret;
}
.file 1 "/somewhere/mine.py"
.file 2 "/somewhere/library.py"
"""


@pytest.fixture(scope="module")
def kernel():
    return wb.from_ptx(DOUBLE).build(1, 32, target="sim")


@pytest.mark.parametrize("scratch", [(), (None, None), (0, np.uint64(0)), (np.zeros(4, np.uint8),) * 2])
def test_unused_pointers_at_the_end_may_be_left_out_or_null(kernel, scratch):
    x = np.arange(32, dtype=np.float32)
    for against in (lambda x: np.add(x, x, out=x), lambda x, scratch, more: np.add(x, x, out=x), kernel):
        assert "matches" in str(kernel.check(x, *scratch, against=against))
    kernel(x, *scratch)
    assert x.tolist() == list(range(0, 64, 2))


def test_a_pointer_that_is_used_needs_an_argument_and_no_number_but_0_is_a_pointer(kernel):
    with pytest.raises(wb.Error, match="'arg0' is missing"):
        kernel()
    with pytest.raises(wb.Error, match="is the int 8"):
        kernel(8)
    with pytest.raises(Fault, match="null pointer"):
        kernel(0)


def test_a_fault_names_the_lines_that_the_ptx_came_from(kernel):
    with pytest.raises(Fault, match=r"library\.py:300, inlined at mine\.py:7") as caught:
        kernel(np.zeros(31, np.float32))
    assert "ld.global" in DOUBLE.split("\n")[caught.value.line - 1]
