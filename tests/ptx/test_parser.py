import pytest

import workbench as wb
from workbench.ptx.control_flow import basic_blocks
from workbench.ptx.data_flow import RegisterFlow
from workbench.ptx.parser import parse
from workbench.ptx.syntax import Identifier, Immediate, MemoryOperand, OperandList, Register

HEAD = ".version 8.0\n.target sm_80\n.address_size 64\n.global .b8 table[64];\n"


def kernel(body):
    registers = ".reg .pred %p<3>; .reg .b32 %r<4>; .reg .b64 %rd<2>, wide;"
    return parse(f"{HEAD}.entry k() {{ {registers}\n{body}\n}}").functions["k"]


@pytest.mark.parametrize(
    ("text", "operand"),
    [
        ("[%rd1]", MemoryOperand(Register("%rd1"))),
        ("[%rd1 + -8]", MemoryOperand(Register("%rd1"), -8)),
        ("[%rd1+4+8]", MemoryOperand(Register("%rd1"), 12)),
        ("[wide+3*4-0x10]", MemoryOperand(Register("wide"), -4)),
        ("[table+16]", MemoryOperand(Identifier("table"), 16)),
        ("table+4+4", Identifier("table", 8)),
        ("{%r1, _}", OperandList((Register("%r1"), Register("_")))),
        ("!%p1", Register("%p1", negated=True)),
        ("010", Immediate(8)),
        ("0fBF800000", Immediate(-1.0)),
    ],
)
def test_an_operand_is_read_whole(text, operand):
    assert kernel(f"mov.b32 %r0, {text};").instructions[0].operands[1] == operand


def test_a_register_knows_its_size_and_its_scope():
    outer, inner = kernel("mov.b64 wide, %rd1; { .reg .b16 wide; mov.b16 wide, 0; }").instructions
    assert (outer.operands[0].size, inner.operands[0].size) == (8, 2)
    assert outer.operands[0] != inner.operands[0]


@pytest.mark.parametrize(
    "body", ["mov.b32 %r0, %r1+4;", "ld.u32 %r0, [%rd1+%rd0];", "ld.u32 %r0, [%rd1;", "?", "call;"]
)
def test_text_that_cannot_be_read_is_refused_with_its_line(body):
    with pytest.raises(wb.KernelError, match="line 6"):
        kernel(body)


def test_what_follows_a_loop_comes_after_it_and_keeps_its_registers_live():
    function = kernel("""mov.b32 %r1, 0; mov.b32 %r2, 7; bra TOP;
        END: st.global.u32 [table], %r2; ret;
        TOP: add.s32 %r1, %r1, 1; setp.ge.s32 %p1, %r1, 9; @%p1 bra END; bra TOP;""")
    blocks = basic_blocks(function, lambda instruction: False)
    (loop,) = {loop for block in blocks for loop in block.loops}
    assert blocks[-1].instructions[0].name == "st" and blocks[-2] is loop.latch
    assert RegisterFlow(blocks).live[loop.header] == {"%r1", "%r2", "table"}
