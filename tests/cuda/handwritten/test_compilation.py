"""Choosing a kernel, and what the compiler tells of it."""

import os
import pickle

import numpy as np
import pytest

import workbench as wb
from workbench.cuda.handwritten import CompileError, compile_kernel, demangle, libraries, read_source
from workbench.errors import SetupError

pytest.importorskip("cuda.bindings.nvrtc")
FILL = "__global__ void fill(int* x) { x[0] = N; }"
MANY = """
extern "C" __global__ void plain(float* a) { __shared__ float s[64]; s[threadIdx.x] = 1; *a = s[3]; }
namespace outer { namespace { static __global__ void hidden(int* b) { *b = 1; } } }
__global__ void twice(float* c) { *c = 1; }
__global__ void twice(int* d) { *d = 1; }
template <class T, int N = 2> __global__ void sum(T* e) { static_assert(N > 0, "empty"); *e = N; }
#define MAKE(name) __global__ void name##_made(short* f) { *f = 1; }
MAKE(one)
int main() {}
"""


def build(text, name=None, options=(), **defines):
    return compile_kernel(read_source(text, options), "sm_80", name, defines)


@pytest.mark.parametrize(
    ("name", "parameter", "dtype"),
    [
        ("plain", "a", "f4"),
        ("hidden", "b", "i4"),
        ("outer::hidden", "b", "i4"),
        ("twice(int*)", "d", "i4"),
        ("twice(float* c)", "c", "f4"),
        ("sum<double, (3 > 2)>", "e", "f8"),
        ("sum<uint8_t>", "e", "u1"),
        ("one_made", "arg0", "i2"),
    ],
)
def test_a_name_picks_its_kernel(name, parameter, dtype):
    kernel = build(MANY, name)
    assert [(p.name, p.type.dtype) for p in kernel.parameters] == [(parameter, np.dtype(dtype))]
    assert kernel.module.functions[kernel.entry].is_kernel and "probe" not in kernel.ptx


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (None, "has 5: plain, outer::hidden, twice, sum, one_made"),
        ("plane", "did you mean 'plain'"),
        ("sum", "needs arguments for `template <class T, int N = 2>`"),
        ("twice", r"overloaded: twice\(float\* c\); twice\(int\* d\)"),
        ("sum<flot>", '"flot" is undefined'),
        ("sum<int, 0>", "(?s)empty.*line 6"),
        (3, "not a C.. name"),
    ],
)
def test_a_bad_name_is_explained(name, message):
    with pytest.raises(wb.Error, match=message):
        build(MANY, name)


def test_a_sole_kernel_needs_no_name():
    assert build(f"#if N\n{FILL}\n#else\n__global__ void other() {{}}\n#endif", N=0).name == "other"
    instance = "template <int N> " + FILL + "\ntemplate __global__ void fill<3>(int*);"
    assert build(instance).name == "fill<3>"


def test_machine_code_has_the_figures_of_its_own_kernel():
    assert [build(MANY, name).machine_code().shared_bytes for name in ("plain", "hidden")] == [256, 0]


def test_parameters_have_their_exact_types():
    kernel = build("""#include <cuda_bf16.h>
        typedef unsigned short word; enum class Mode : char { a }; struct Pair { double x; int y; };
        struct Open;
        extern "C" __global__ void __launch_bounds__(64) k(const float4* __restrict__ a, volatile word b[],
            half2* c, __nv_bfloat16 d, bool e, size_t f, Mode g, void* h, const Pair* i, Pair j, int,
            float (*rows)[8], float** m, Open* n, const int o = 3) {}""")
    found = [
        (n, t.is_pointer, t.is_const, t.dtype and t.dtype.name, t.lanes, t.size) for n, t in kernel.parameters
    ]
    assert found == [
        ("a", True, True, "float32", 4, 16),
        ("b", True, False, "uint16", 1, 2),
        ("c", True, False, "float16", 2, 4),
        ("d", False, False, "bfloat16", 1, 2),
        ("e", False, False, "bool", 1, 1),
        ("f", False, False, "uint64", 1, 8),
        ("g", False, False, "int8", 1, 1),
        ("h", True, False, None, 1, 0),
        ("i", True, True, None, 1, 16),
        ("j", False, False, None, 1, 16),
        ("arg10", False, False, "int32", 1, 4),
        ("rows", True, False, "float32", 1, 4),
        ("m", True, False, None, 1, 8),
        ("n", True, False, None, 1, 0),
        ("o", False, False, "int32", 1, 4),
    ]


def test_variables_have_their_names_and_shapes():
    kernel = build(
        """namespace filter { __constant__ float taps[3][5]; } __device__ unsigned count = 1;
        template <class T> __global__ void k(T* x) {
            constexpr int pad = 1;
            __shared__ T tile[TILE][TILE + pad], one;
            extern __shared__ short rest[];
            tile[threadIdx.x][0] = one = filter::taps[1][count]; __syncthreads();
            *x = tile[1][1] + one + rest[0];
        }""",
        "k<double>",
        TILE=4,
    )
    assert {v.name: (v.space, v.type.dtype.name, v.type.shape) for v in kernel.variables.values()} == {
        "filter::taps": ("const", "float32", (3, 5)),
        "count": ("global", "uint32", ()),
        "tile": ("shared", "float64", (4, 5)),
        "one": ("shared", "float64", ()),
        "rest": ("shared", "int16", (0,)),
    }
    assert demangle("_ZZ9transposeE4tile") == demangle("_ZZ1kILi4EEvPfE4tile_0") == "tile"


@pytest.mark.parametrize("own", ["", "#define N 1\n", "#ifndef N\n#define N 1\n#endif\n"])
@pytest.mark.parametrize(("value", "stored"), [(np.int8(77), 77), (77.5, 77), ("70 + 7", 77), (True, 1)])
def test_defines_win_over_the_source(own, value, stored):
    kernel = build(own + FILL, N=value, SPARE="-G")
    assert f", {stored};" in kernel.ptx and kernel.unused_defines == ("SPARE",)


@pytest.mark.parametrize("defines", [{"N": "1\n#define M"}, {"N": "1 /*"}, {"N": None}, {"N -G": 1}])
def test_bad_defines_are_refused(defines):
    with pytest.raises(wb.Error, match="cannot define"):
        build(FILL, **defines)


def test_a_source_that_resets_a_define_is_refused():
    with pytest.raises(CompileError, match="sets it again"):
        build("#undef N\n#define N 2\n" + FILL, N=1)


def test_conditions_see_the_macros_of_standard_headers():
    text = "#include <cuda.h>\n#if CUDA_VERSION >= 11000 && INT_MAX > 65535 && defined(M_PI)\n"
    assert build(text + FILL + "\n#endif", N=1).name == "fill"


def test_a_host_library_brings_the_small_floats():
    kernel = build("#include <cublas_v2.h>\n__global__ void k(__nv_bfloat16* x) {}")
    assert kernel.parameters[0].type.dtype.name == "bfloat16"


def test_a_define_sets_the_unrolling():
    text = "__global__ void k(float* x) {\n#pragma unroll U\nfor (int i = 0; i < 64; ++i) x[i] *= x[0]; }"
    assert [build(text, U=factor).ptx.count("mul.f32") for factor in (1, 4)] == [1, 4]


def test_host_code_is_left_out_and_lines_are_kept():
    kernel = build(r"""#include <torch/extension.h>
#include <iostream>
#include "helper_cuda.h"
using namespace std; using namespace std::chrono; using std::cout;
#define CHECK(call) do { if (call) exit(1); } while (0)
#define BOTH __host__ __device__
float* x; const char* title = "} /* {"; typedef std::vector<float> Host; static cudaEvent_t start;
constexpr int half_of(int n) { return n / 2; }
const int N = half_of(8);
struct Box { int n; Box() = default; Box(Host h) : n{1} { cout << R"(})"; } BOTH int get() const { return n; }
    friend ostream& operator<<(ostream& o, Box b) { return o; } };
class Timer { public: std::string name; ~Timer() {} };
__global__ void k(float* x, Box box, uint n, std::int64_t m) { int unused = 1;
    x[0] = std::min(std::sqrt(x[N]), FLT_MAX) + M_PI + numeric_limits<int>::max() + box.get() - INFINITY;
    static_assert(std::numeric_limits<short>::min() == SHRT_MIN && offsetof(Box, n) == 0, ""); }
#ifdef _WIN32
int wmain() {
#else
int main() {
#endif
    k<<<1, 1'000>>>(x, {}, 1, 2); CHECK(cudaFree(x)); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("k", &k); }""")
    assert [(w.line, w.text) for w in kernel.warnings] == [
        (13, 'variable "unused" was declared but never referenced')
    ]
    (store,) = [i for i in kernel.module.functions[kernel.entry].instructions if i.name == "st"]
    assert store.origin == (("kernel.cu", 14),)


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("int main() {\n}\n__global__ void k(int* x) { *x = y; }", 3, r"\*x = y; }"),
        ("int f() { return 1; }\n__global__ void k(int* x) { *x = f(); }", 2, "line 1 of the CUDA. is host"),
        ('#include "mine.h"\n__global__ void k(real* x) {}', 2, r"not found \(mine.h\)"),
        ('static_assert(1 > 2, "odd");\n__global__ void k() {}', 1, "odd"),
        ("__global__ void k() {\n    if (true) {\n}\n", 2, 'has no "}"'),
        ("__global__ void k(int a,\n    int b) {\n  if (a) {\n  }\nint main() {\n}", 2, 'has no "}"'),
        ("__global__ void k() {\n  if (1)\n  {\n    if (2) {}\n}\nint main() {\n}", 3, 'has no "}"'),
        ('#line 100 "other.cu"\n# 7 "third.cu"\n' + FILL, 3, '"N" is undefined'),
        (FILL, 1, 'defines={"N"'),
    ],
)
def test_errors_show_the_users_line(text, line, message):
    with pytest.raises(CompileError, match=message) as caught:
        build(text)
    assert pickle.loads(pickle.dumps(caught.value)).line == line


def test_own_headers_travel_with_the_source_and_are_never_stale(tmp_path):
    (tmp_path / "lib").mkdir()
    main, value = tmp_path / "my kernel.cu", tmp_path / "lib" / "value.h"
    main.write_bytes(b'\xef\xbb\xbf#include "a.h"\r\n#include <value.h> // caf\xe9\r\n' + FILL.encode())
    (tmp_path / "a.h").write_text('#pragma once\n#include "lib/../lib/value.h"\nvoid log(std::string);')
    sources = []
    for number in (71, 72):
        value.write_text(f"#pragma once\nconst int N = {number};")
        sources.append(pickle.loads(pickle.dumps(read_source(main, ["-I", str(value.parent)]))))
    value.unlink()
    assert sources[0].digest != sources[1].digest
    for number, source in zip((71, 72), sources):
        ptx = compile_kernel(source, "sm_80").ptx
        assert f", {number};" in ptx and '"my kernel.cu"' in ptx


def test_unreadable_sources_are_explained(tmp_path):
    for source, message in [
        ("a.cu", "pathlib.Path"),
        (" \n", "empty"),
        (tmp_path / "a.cu", "no such"),
        (3, "int"),
        ("// made by a compiler\n.version 8.0\n.target sm_80", "from_ptx"),
    ]:
        with pytest.raises(wb.Error, match=message):
            read_source(source)


@pytest.mark.parametrize("options", ["-G", ["fast"], ["--no-such"], ["-arch=sm_70"], ["-I"], [3]])
def test_bad_options_are_explained(options):
    with pytest.raises(wb.Error, match="cannot use the option"):
        build(FILL, options=options, N=1)


def test_options_replace_the_defaults():
    text = "__global__ void k(float* x) { x[0] *= N; }"
    assert "mul.ftz" in build(text, options=["--use_fast_math", "-std=c++20", "-lineinfo", "-D", "N=3"]).ptx


def test_cub_compiles_beside_defines_with_the_names_of_its_own_parameters():
    text = """#include <cub/cub.cuh>
    __global__ void k(T* x) { typedef cub::BlockReduce<T, BLOCK_DIM_X> Reduce;
        static_assert(std::is_same_v<T, int>);
        __shared__ typename Reduce::TempStorage storage; *x = Reduce(storage).Sum(x[threadIdx.x]); }"""
    assert "bar.sync" in build(text, T="int", BLOCK_DIM_X=64).ptx


def test_absent_cuda_headers_get_the_install_command(monkeypatch):
    monkeypatch.setattr(libraries, "include_folders", tuple)
    with pytest.raises(SetupError, match=r"(?s)mma\.h.*pip install"):
        build("#include <mma.h>\n" + FILL, N=1)


def test_a_template_with_defaults_needs_no_arguments():
    text = "template <int N = 256 / 4, class T = short> __global__ void fill(T* x) { x[0] = N; }"
    for name in (None, "fill"):
        kernel = build(text, name)
        assert kernel.name == "fill<>" and kernel.parameters[0].type.dtype == np.int16


def test_functions_of_the_host_may_come_from_a_macro():
    text = r"""#include <torch/extension.h>
    #define CONSTANT(name) const int name = 3;
    CONSTANT(three)
    __global__ void fill_kernel(int* x) { x[0] = three; }
    #define BIND(name, type)                        \
        torch::Tensor run_##name(torch::Tensor x) { \
            const int blocks = x.size(0);           \
            name##_kernel<<<blocks, 1>>>(x.data_ptr<type>()); return x; }
    BIND(fill, int)
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("fill", &run_fill); }"""
    assert build(text).name == "fill_kernel"


def test_what_only_the_host_uses_is_not_called_unused():
    text = """static __device__ int result;
    static __host__ __device__ int twice(int x) { return 2 * x; }
    __global__ void k() { int spare = 1; result = 1; }
    int main() { int n = twice(1); cudaMemcpyFromSymbol(&n, result, 4); }"""
    assert ["spare" in warning.text for warning in build(text).warnings] == [True]


def test_a_function_of_the_host_may_share_its_name_with_a_macro():
    text = """int reserve(void** out, int line);
    int reserve(void** out, int line) { return cudaMalloc(out, line); }
    #define reserve(out) reserve(out, __LINE__)
    #define NAMED(name) my_##name()
    void NAMED(wait) { cudaDeviceSynchronize(); }
    __global__ void k(int* x) { x[0] = 1; }"""
    assert build(text).name == "k"


def test_a_file_may_ask_which_system_it_is_compiled_for():
    text = """#include <cuda/atomic>
    #if !defined(__linux__) && !defined(_WIN32)
    #error no such system
    #endif
    __global__ void k(int* x) { cuda::atomic_ref<int>(*x) += 1; }"""
    assert build(text).name == "k"


def test_a_texture_reference_is_said_to_be_gone():
    with pytest.raises(CompileError, match="CUDA 12 removed texture references"):
        build("texture<float, 1> table;\n__global__ void k(float* x) { x[0] = tex1Dfetch(table, 0); }")


def test_private_names_are_the_same_in_every_process():
    kernel = build("namespace { __constant__ int N; " + FILL + "}")
    assert str(os.getpid()) not in "".join([kernel.entry, *kernel.variables])


def test_a_managed_variable_has_its_type():
    (variable,) = build("__managed__ short N[3]; " + FILL.replace("N", "N[1]")).variables.values()
    assert (variable.type.dtype, variable.type.shape) == (np.int16, (3,))


def test_thrust_has_its_complex_numbers():
    text = "#include <thrust/complex.h>\n__global__ void k(thrust::complex<float>* z) { *z = abs(*z); }"
    assert build(text).parameters[0].type.dtype == np.complex64


def test_curand_is_needed_only_if_device_code_uses_it():
    assert build("#include <curand_kernel.h>\n" + FILL, N=1).name == "fill"
    text = "#include <curand_kernel.h>\n__global__ void k(curandState* s) { curand_init(1, 0, 0, s); }"
    if any(os.path.isfile(f"{folder}/curand_kernel.h") for folder in libraries.include_folders()):
        assert build(text).parameters[0].type.size == 48
    else:
        with pytest.raises(SetupError, match="pip install nvidia-curand"):
            build(text)


@pytest.mark.parametrize("options", [["-std=c++11"], ["--std", "c++03", "-maxrregcount", "32"]])
def test_the_options_of_an_old_makefile_serve(options):
    assert build(FILL, options=options, N=1).parameters[0].type.dtype == np.int32
