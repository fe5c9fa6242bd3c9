"""Programs, spaces and readers that the tests of the notebook share."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest

import workbench as wb
from tuning.benchmarks.four_kernels import saxpy

widgets = pytest.importorskip("ipywidgets")

X, Y = np.random.default_rng(0).random((2, 4099), dtype=np.float32)
SAXPY = (saxpy, 2.0, X.copy(), Y.copy())


def tiled(s, knob):
    lanes, threads = knob("lanes", [1, 2, 4]), knob("threads", [64, 128, 256, 2048])
    s = s.split("i", lanes, into=("i", "lane")).split("i", threads, into=("block", "thread"))
    return s.bind("block", "blockIdx.x").bind("thread", "threadIdx.x").vectorize("lane")


TRANSPOSE = """__global__ void transpose(const float* A, float* T, int n) {
    __shared__ float tile[TILE][TILE + PAD];
    int i = blockIdx.y * TILE, j = blockIdx.x * TILE, x = threadIdx.x, y = threadIdx.y;
    tile[y][x] = A[(i + y) * n + j + x];
    __syncthreads();
    T[(j + y) * n + i + x] = tile[x][y];
}"""
TRANSPOSE_ARGS = (X[: 64 * 64].reshape(64, 64).copy(), np.zeros((64, 64), np.float32), 64)


def tiles(code, knob):
    tile, pad = knob("tile", [32, 16, 8]), knob("pad", [0, 1])
    if tile == 8 and pad:
        return None
    return code.build((64 // tile, 64 // tile), (tile, tile), defines={"TILE": tile, "PAD": pad})


def transposed(A, T, n):
    T[:] = A.T


def floats(*shape):
    return wb.spec(shape, "float32")


class Reading(HTMLParser):
    """The text that a browser would show of some HTML, and the tags in it."""

    def __init__(self, html):
        super().__init__()
        self.text, self.tags, self.attributes = "", set(), set()
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += "" if self.cdata_elem == "style" else data


def marked_lines(html):
    """The numbers of the lines of source that an error marks."""
    return sorted(set(map(int, re.findall(r'wb-wrong"[^>]*><small> *(\d+)', html))))


def descendants(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from descendants(child)


def html_of(widget):
    return "".join(part.value for part in descendants(widget) if isinstance(part, widgets.HTML))


def text_of(widget):
    return Reading(html_of(widget)).text


def press(widget, description):
    (button,) = [
        b for b in descendants(widget) if isinstance(b, widgets.Button) and b.description == description
    ]
    assert not button.disabled
    button.click()


def take(w, step, loop=None, **fields):
    """Fill in the editor's fields, and press Apply."""
    for name, value in ({"loop": loop} if loop else {}).items() | {("step", step)}:
        w.editor.fields[name].value = value
    for name, value in fields.items():
        assert w.editor.fields[name].layout.display != "none"
        w.editor.fields[name].value = value
    press(w, "Apply")


def open_widgets():
    return len(widgets.widgets.widget._instances)
