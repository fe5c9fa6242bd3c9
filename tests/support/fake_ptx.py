"""Hand-written kernels on the fake GPU: a module of PTX, which runs on the simulator at raw addresses."""

import numpy as np

from tests.support.fake_streams import pool
from workbench.runtime.handwritten.entries import parse_cached
from workbench.sim import ptx
from workbench.targets import H100


class PtxCode:
    """Its variables live in host memory, and keep their values from launch to launch."""

    def __init__(self, text):
        self.module = parse_cached(text)
        self.variables = {}

    def address_of(self, name):
        return self.variables.setdefault(
            name, np.zeros(self.module.variables[name].size, np.uint8)
        ).ctypes.data

    def run(self, name, grid, block, args, shared, enqueue):
        """`enqueue` is told of the arrays that the launch reads, and of those that it writes."""
        params = self.module.functions[name].params
        values = [_value(param, arg) for param, arg in zip(params, args, strict=True)]
        symbols = {name: data.tobytes() for name, data in self.variables.items()}
        launch = ptx.PtxLaunch(grid, block, values, H100, shared, symbols)
        run = ptx.run(ptx.PtxProgram(self.module, name), launch, every_check=False)
        masks = {array: mask for array in launch.arrays if (mask := run.written(array)) is not None}
        enqueue([array.data for array in launch.arrays], [array.data for array in masks])
        for array, mask in masks.items():
            array.data[mask] = run.contents(array)[mask]
        for variable, data in run.symbols.items():
            self.address_of(variable)
            self.variables[variable][:] = np.frombuffer(data, np.uint8)


def _value(param, arg):
    """As CuPy passes it: its own arrays and Python's integers as 8 bytes, and NumPy's values as they are."""
    if isinstance(arg, np.generic | np.ndarray):
        assert arg.size == 1 and arg.nbytes == param.size and type(arg) is not np.void, (param, arg)
        data = arg.tobytes()
        words = np.frombuffer(data, np.uint64, len(data) // 8).tolist()  # a struct may hold addresses
        pointers = {8 * at: _memory_at(param, word) for at, word in enumerate(words) if pool.block_at(word)}
        return ptx.ParameterValue(param.name, data, pointers)
    address = arg if isinstance(arg, int) else arg.data.ptr
    assert param.size == 8 and pool.block_at(address), f"{param.name} does not point into the GPU's memory"
    return ptx.ParameterValue(param.name, pointers={0: _memory_at(param, address)})


def _memory_at(param, address):
    start = pool.block_at(address)
    data = pool.blocks[start][0][address - start :]
    return ptx.GlobalArray(param.name, data.dtype, data.shape, data, address % 256)
