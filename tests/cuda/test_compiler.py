"""NVRTC, and the caches in front of it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from workbench.cuda import cache, compile_source, compiler
from workbench.errors import KernelError, SetupError


def text(factor=2):
    return f'extern "C" __global__ void scale(float* x) {{ x[threadIdx.x] *= {factor}; }}'


@pytest.fixture(autouse=True)
def compilations(tmp_path, monkeypatch):
    """An empty cache, and a list that grows each time NVRTC runs."""
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    runs, run_nvrtc = [], compiler._run_nvrtc
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda *args: runs.append(args) or run_nvrtc(*args))
    compile_source.cache_clear()
    return runs


def compile_as_a_new_process_would(source, arch="sm_90"):
    compile_source.cache_clear()
    return compile_source(source, arch)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_it_compiles_without_a_gpu_and_keeps_denormals(arch):
    compiled = compile_source(text(3), arch)
    assert compiled.cubin.startswith(b"\x7fELF") and f".target {arch}" in compiled.ptx
    assert "mul.f32" in compiled.ptx and "ftz" not in compiled.ptx
    assert 0 < compiled.registers <= 16
    assert (compiled.spill_bytes, compiled.local_bytes, compiled.shared_bytes) == (0, 0, 0)


def test_it_reports_the_worst_kernels_spills_and_local_memory():
    greedy = """extern "C" __global__ void __launch_bounds__(1024, 2) greedy(volatile float* x) {
        float held[48];
        for (int i = 0; i < 48; ++i) held[i] = x[i];
        for (int i = 0; i < 48; ++i) x[i] = held[47 - i];
    }"""
    compiled = compile_source(greedy + text(), "sm_90")
    assert compiled.registers == 32 and compiled.spill_bytes > 0 and compiled.local_bytes > 0


def test_only_the_same_text_architecture_and_compiler_hit_the_cache(compilations, monkeypatch):
    first = compile_source(text(), "sm_90")
    assert compile_source(text(), "sm_90") is first
    assert compile_as_a_new_process_would(text()) == first and len(compilations) == 1

    assert compile_source(text(5), "sm_90").ptx != first.ptx
    assert compile_source(text(), "sm_80").ptx != first.ptx
    major, minor = compiler.nvrtc_version()
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (major, minor - 1))
    compile_as_a_new_process_would(text())
    assert len(compilations) == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda good: b"",
        lambda good: good[: len(good) // 2],
        lambda good: good[:200] + bytes([good[200] ^ 1]) + good[201:],
    ],
    ids=["emptied", "cut short", "one bit"],
)
def test_a_damaged_entry_is_rebuilt(damage, compilations):
    first = compile_source(text(), "sm_90")
    (entry,) = cache.cache_folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert compile_as_a_new_process_would(text()).cubin == first.cubin
    assert len(compilations) == 2


def test_an_entry_under_another_ones_name_is_not_used():
    cache.save("one", {"cubin": b"1"})
    assert cache.load("one", ["cubin"]) == {"cubin": b"1"}
    (cache.cache_folder() / "one.zip").rename(cache.cache_folder() / "two.zip")
    assert cache.load("two", ["cubin"]) is None


def test_line_info_is_there_only_on_request():
    text = 'extern "C" __global__ void fill(int* X) { X[0] = 1; }'
    assert ".loc\t" not in compile_source(text, "sm_90").ptx
    assert ".loc\t" in compile_source(text, "sm_90", line_info=True).ptx


def test_a_full_cache_drops_what_was_used_longest_ago(monkeypatch):
    for age, key in enumerate(["new", "old", "oldest"]):
        cache.save(key, {"cubin": os.urandom(10_000)})
        os.utime(cache.cache_folder() / f"{key}.zip", (0, 100 - age))
    assert cache.load("oldest", ["cubin"])
    monkeypatch.setattr(cache, "MAX_BYTES", 35_000)
    monkeypatch.setattr(cache, "_SAVES_BETWEEN_TRIMS", 1)
    cache.save("newest", {"cubin": os.urandom(10_000)})
    assert {path.stem for path in cache.cache_folder().iterdir()} == {"newest", "oldest", "new"}


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "file"))
    assert compile_source(text(), "sm_90").cubin


def test_threads_compile_at_once():
    factors = [3, 5, 3, 7, 5, 9]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda factor: compile_source(text(factor), "sm_90").cubin, factors))
    jobs = [compiler.NvrtcJob(text(factor), compiler.options_for("sm_90")) for factor in factors]
    assert together == [compiler._run_nvrtc(job)["cubin"] for job in jobs]


def test_two_processes_share_the_cache(compilations):
    sources = [text(factor) for factor in (3, 5, 7)]
    script = f"from workbench.cuda import compile_source\nfor s in {sources!r}: compile_source(s, 'sm_90')"
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    assert [process.wait(60) for process in processes] == [0, 0]
    assert len(list(cache.cache_folder().iterdir())) == 3
    assert all(compile_source(source, "sm_90").cubin for source in sources) and not compilations


def test_failures_are_short_and_say_what_to_do():
    with pytest.raises(KernelError, match=r'kernel\.cu\(1\).*"missing" is undefined'):
        compile_source(text("missing"), "sm_90")
    with pytest.raises(SetupError, match=r"'sm_11'.*does not know it"):
        compile_source(text(), "sm_11")


def test_without_nvrtc_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    compiler._nvrtc.cache_clear()
    with pytest.raises(SetupError, match=r"extra \[nvrtc\]"):
        compile_source(text(), "sm_90")
