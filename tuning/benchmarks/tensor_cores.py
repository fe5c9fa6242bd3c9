"""The machine code and the predicted times of contractions on tensor cores, with `mma.sync` and `wgmma`.

    python -m tuning.benchmarks.tensor_cores [--nvdisasm PATH]

Nothing here is measured. It needs NVRTC, and for the instructions `nvdisasm`, which the CUDA toolkit and the
wheel nvidia-cuda-nvdisasm have. It fails if a `wgmma` kernel spills, or ptxas serializes it.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import workbench as wb
from workbench.kernels.attention import masked_attention

HEADER = ("program", "GPU", "instruction", "SASS", "registers", "spills", "serialized", "predicted µs")
_LARGE, _AWKWARD = [(4096, 4096)] * 2, [(4000, 4104), (4104, 4040)]
_HEADS, _IMAGES = [(4, 32, 4096, 128)] * 3, [(32, 128, 64, 64), (128, 128, 3, 3)]
_ON_HOPPER = [("sim:h100", "mma"), ("sim:h100", "wgmma")]
_ON_ALL = [*_ON_HOPPER, ("sim:t4", "mma")]

matmul = wb.program(lambda A, B: A @ B)
CASES = {
    "float16 matmul": (matmul, "float16", _LARGE, _ON_ALL),
    "bfloat16 matmul, awkward": (matmul, "bfloat16", _AWKWARD, _ON_HOPPER),
    "with bias and ReLU": (wb.kernels.matmul_bias_relu, "float16", [*_LARGE, (4096,)], _ON_HOPPER),
    "attention": (
        wb.program(lambda Q, K, V: masked_attention(Q, K, V, True)),
        "bfloat16",
        _HEADS,
        _ON_HOPPER,
    ),
    "causal attention": (wb.kernels.causal_attention, "bfloat16", _HEADS, _ON_HOPPER),
    "float16 convolution": (wb.kernels.conv2d, "float16", _IMAGES, _ON_ALL),
    "int8 matmul": (wb.program(lambda A, B: A.astype(np.int32) @ B.T), "int8", _LARGE, _ON_ALL),
    "TF32 matmul": (wb.program(lambda A, B: wb.tf32(A) @ wb.tf32(B)), "float32", _LARGE, _ON_HOPPER[:1]),
}


def tensor_instructions(cubin, nvdisasm):
    """The kinds of matrix instruction and of bulk copy in the machine code."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        sass = subprocess.run([nvdisasm, "-c", path], capture_output=True, text=True, check=True).stdout
    return sorted(set(re.findall(r"\b([HI]G?MMA\.[\dx]+|UTMA(?:LDG|STG))", sass)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nvdisasm", default=shutil.which("nvdisasm"))
    nvdisasm, faults = parser.parse_args().nvdisasm, 0
    for row in HEADER, ["---"] * len(HEADER):
        print(f"| {' | '.join(row)} |")
    for name, (program, dtype, shapes, ways) in CASES.items():
        args = [wb.spec(shape, dtype) for shape in shapes]
        for target, instruction in ways:
            knobs = {"instruction": instruction} if instruction == "wgmma" else {}
            kernel = program.schedule_with(knobs, *args, target=target).build(target)
            compiled = kernel.compile()
            is_serialized = "serialized" in compiled.log
            faults += instruction == "wgmma" and bool(is_serialized or compiled.spill_bytes)
            sass = ", ".join(tensor_instructions(compiled.cubin, nvdisasm)) if nvdisasm else "not read"
            cells = [name, kernel.target.name, instruction, sass, compiled.registers, compiled.spill_bytes]
            cells += ["yes" if is_serialized else "no", f"{1000 * kernel.predict().time_ms:,.0f}"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return f"{faults} wgmma kernels spill or are serialized." if faults else 0


if __name__ == "__main__":
    sys.exit(main())
