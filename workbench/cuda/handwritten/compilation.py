"""One kernel of a user's source: its PTX, what the compiler knows of it, and its machine code."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from workbench.cuda import compiler
from workbench.cuda.compiler import Compiled, NvrtcFailure
from workbench.cuda.handwritten import layouts, libraries, probe, unset_variables
from workbench.cuda.handwritten.defines import Defines, as_macros
from workbench.cuda.handwritten.diagnostics import CompilerMessage, explain, messages
from workbench.cuda.handwritten.files import CudaSource
from workbench.cuda.handwritten.probe import CParameter, CType, CVariable
from workbench.cuda.handwritten.selection import (
    KernelHead,
    as_expression,
    base_name,
    choose,
    demangle,
    name_parts,
    unresolved,
)
from workbench.cuda.handwritten.tokens import identifiers
from workbench.cuda.handwritten.translation import PRELUDE, Translation, translate
from workbench.errors import ArgumentError
from workbench.ptx import PtxModule, parse

_QUESTION_FILE = "workbench-kernel-name"


@dataclass(frozen=True, eq=False)
class CudaKernel:
    """A kernel as PTX with line information. `machine_code()` takes it the rest of the way."""

    source: CudaSource
    defines: Defines
    arch: str
    name: str  # for display: "sum<float, 256>"
    entry: str  # in the PTX and the cubin
    ptx: str = field(repr=False)  # its `.file` lines have the names of `source.files`
    module: PtxModule = field(repr=False)
    parameters: tuple[CParameter, ...]
    restricted: frozenset[str]  # the parameters that are declared __restrict__
    variables: Mapping[str, CVariable]  # by their names in the PTX
    unset: Mapping[tuple[str, str], str]  # by function and register: a variable that has no value yet
    warnings: tuple[CompilerMessage, ...]
    unused_defines: tuple[str, ...]  # those that no file and no other define mentions

    def machine_code(self, with_others: bool = False) -> Compiled:
        """The cubin, with this kernel's registers and spills. It has the source's other kernels if asked."""
        return _machine_code(
            self.source, self.defines, self.arch, self.name, "" if with_others else self.entry
        )


def compile_kernel(
    source: CudaSource, arch: str, name: str | None = None, defines: Mapping[str, object] | None = None
) -> CudaKernel:
    """Compile to PTX for an architecture such as "sm_80", or return the cached result.

    `name` may be None if there is one kernel. `defines` replace the source's own `#define`s of those names.
    """
    if name is not None and not (isinstance(name, str) and re.fullmatch(r"[ :]*[^\W\d][^\n\r\0;#]*", name)):
        fix = 'pass text such as "scale" or "sum<float, 256>"'
        raise ArgumentError("find", f"the kernel {name!r}", "that is not a C++ name", fix)
    arch = compiler.arch_for("\n".join(file.text for file in source.files), arch)
    return _compile_kernel(source, arch, name and name.strip(), as_macros(defines))


@lru_cache(maxsize=32)
def _compile_kernel(source: CudaSource, arch: str, name: str | None, defines: Defines) -> CudaKernel:
    translation = translate(source, defines, name)
    virtual = arch.replace("sm_", "compute_")
    try:  # The text nearly always shows which kernel is meant, and then one compilation does.
        chosen = _with_sole_instance(choose(name, translation.heads), translation.heads)
        output = _run(translation, defines, virtual, chosen, translation.probed_texts, asks=True)
        is_settled = name is not None or len(set(_entries(output["ptx"].decode()))) == 1
    except (ArgumentError, NvrtcFailure):
        is_settled = False
    if not is_settled:
        chosen, output = _choose_by_compiling(translation, defines, virtual, name)
    ptx, answers = probe.read_answers(_with_own_file_names(output["ptx"].decode(), source))
    ptx, unset = unset_variables.read_marks(ptx, translation.unset_names)
    module, entry = parse(ptx), output["names"].decode()
    types = answers.get(0, [])
    if any(map(layouts.may_be_struct, types)):
        with suppress(NvrtcFailure):  # without its members, a struct can still be passed as NumPy's
            debug = _run(translation, defines, virtual, chosen, translation.texts, describes_types=True)
            types = layouts.with_members(types, debug["ptx"].decode(), debug["names"].decode())
    own_lines = [i.origin[-1][1] for i in module.functions[entry].instructions if i.origin]
    head = _head_of(translation.heads, base_name(chosen), len(types), own_lines)
    names = [
        name if name and head.parameter_names.count(name) == 1 else f"arg{at}"
        for at, name in enumerate(head.parameter_names)
    ]
    words = set(identifiers(" ".join([chosen, *(f.text for f in source.files), *dict(defines).values()])))
    return CudaKernel(
        source=source,
        defines=defines,
        arch=arch,
        name=chosen,
        entry=entry,
        ptx=ptx,
        module=module,
        parameters=tuple(map(CParameter, names, types)),
        restricted=frozenset(names[at] for at in head.restricted),
        variables=dict(_variables(module, translation, answers)),
        unset=unset,
        warnings=tuple(
            message
            for message in messages(output["log"].decode(errors="replace"), source, "warning")
            if message.code and not _is_used_by_host(message, translation)
        ),
        unused_defines=tuple(macro for macro, _ in defines if macro not in words),
    )


def _is_used_by_host(warning: CompilerMessage, translation: Translation) -> bool:
    """Whether a warning calls something unused only because the compiler did not see the host's code."""
    unused = re.match(r'\w+ "(\w+).*" was (declared but never referenced|set but never used)', warning.text)
    return bool(unused and unused[1] in translation.host_words)


def _choose_by_compiling(
    translation: Translation, defines: Defines, arch: str, name: str | None
) -> tuple[str, dict[str, bytes]]:
    """Let the compiler list the kernels, since macros can make some and `#if` can hide others."""
    try:
        ptx = _run(translation, defines, arch, None, translation.texts)["ptx"].decode()
    except NvrtcFailure as failure:
        raise explain(failure.log, translation, defines) from None
    entries = _entries(ptx)
    heads = [head for head in translation.heads if head.template or head.name in entries or name]
    heads += [KernelHead(entry) for entry in entries if entry not in {head.name for head in heads}]
    chosen = _with_sole_instance(choose(name, heads or translation.heads), translation.heads)
    for texts in (translation.probed_texts, translation.texts):  # the second does without variables' types
        try:
            return chosen, _run(translation, defines, arch, chosen, texts, asks=True)
        except NvrtcFailure as failure:
            log = failure.log
    errors = messages(log, translation.source, "error")
    if not errors or any(error.code for error in errors) or not log.count(_QUESTION_FILE):
        raise explain(log, translation, defines)  # such as an error in this instance of a template
    raise unresolved(chosen, heads or translation.heads, errors[0].text)


def _with_sole_instance(name: str, heads: Sequence[KernelHead]) -> str:
    """A template's name with arguments: its defaults, or else those of its only explicit instance."""
    heads = [head for head in heads if head.name == name]
    instances = [head.instance for head in heads if head.instance]
    if any(head.has_defaults for head in heads) and all(head.template or head.instance for head in heads):
        return f"{name}<>"
    return name + instances[0] if len(instances) == 1 else name


def _entries(ptx: str) -> list[str]:
    names = map(demangle, re.findall(r"^[.\w ]*\.entry ([\w$]+)", ptx, re.MULTILINE))
    return [name for name in names if not name.startswith("cub::")]  # CUB brings an empty kernel


def _run(
    translation: Translation,
    defines: Defines,
    arch: str,
    kernel: str | None,
    texts: Mapping[str, str],
    asks: bool = False,
    only_entry: str = "",
    describes_types: bool = False,
) -> dict[str, bytes]:
    source = translation.source
    options = [*compiler.options_for(arch, translation.is_minimal), "--generate-line-info"]
    options.append(f"--pre-include={PRELUDE}")
    if describes_types and "-G" not in source.options:
        options.append("--device-debug")
    if only_entry:  # or ptxas would spend its time on the file's other kernels too
        options.append(f"--ptxas-options=--entry={only_entry}")
    if translation.needs_cuda_headers:
        options += [f"-I{folder}" for folder in libraries.include_folders()]
    # NVRTC refuses an option that is given twice, so the user's replace ours.
    given = {option.lstrip("-").partition("=")[0] for option in source.options} - {
        "pre-include",
        "ptxas-options",
    }
    given |= {"ftz"} if "use_fast_math" in given else set()
    given |= {"generate-line-info"} if "lineinfo" in given else set()
    options = [option for option in options if option.lstrip("-").partition("=")[0] not in given]
    headers = {**texts, **translation.support(defines)}
    text = headers.pop(source.file_name)
    expressions = (as_expression(kernel),) if kernel else ()
    if kernel and asks:
        text += f'\n\n#line 1 "{_QUESTION_FILE}"\n{probe.ask_parameters(as_expression(kernel))}\n'
    job = compiler.NvrtcJob(
        text, (*options, *source.options), source.file_name, tuple(headers.items()), expressions
    )
    return compiler.run_cached(job, libraries.header_versions() if translation.needs_cuda_headers else "")


@lru_cache(maxsize=32)
def _machine_code(source: CudaSource, defines: Defines, arch: str, name: str, only_entry: str) -> Compiled:
    translation = translate(source, defines, name)
    try:
        output = _run(translation, defines, arch, name, translation.texts, only_entry=only_entry)
    except NvrtcFailure as failure:
        raise explain(failure.log, translation, defines) from None
    output["ptx"] = _with_own_file_names(output["ptx"].decode(), source).encode()
    return compiler.read_output(arch, output, output["names"].decode())


def _with_own_file_names(ptx: str, source: CudaSource) -> str:
    """NVRTC puts the working directory before the names of files that it is given as text."""
    names = sorted([PRELUDE, *(file.name for file in source.files)], key=len, reverse=True)

    def rename(match: re.Match[str]) -> str:
        path = re.sub(r"\\+", "/", match[2])
        own = (name for name in names if path.endswith(f"/{name}") and "/include/cccl/" not in path)
        return f'{match[1]}"{next(own, match[2])}"'

    return re.sub(r'(\.file\s+\d+ )"(.*)"', rename, ptx)


def _head_of(heads: Sequence[KernelHead], name: str, count: int, lines: Sequence[int]) -> KernelHead:
    """The declaration of a compiled kernel. Among overloads, it is the one with most of the code's lines."""
    fitting = [head for head in heads if head.name == name and len(head.parameter_names) == count]
    from_macro = KernelHead(name, parameter_names=("",) * count)
    return max(fitting, key=lambda head: sum(line in head.lines for line in lines), default=from_macro)


def _variables(
    module: PtxModule, translation: Translation, answers: Mapping[int, list[CType]]
) -> Iterator[tuple[str, CVariable]]:
    scopes = [module.variables, *(function.variables for function in module.functions.values())]
    for variable in (variable for scope in scopes for variable in scope.values()):
        if variable.space not in ("global", "const", "shared"):
            continue
        name = demangle(variable.name)
        owner = name_parts(variable.name)[-1] if variable.name.startswith("_ZZ") else ""
        types = {  # a pointer holds an address, whatever it points to
            CType(found.text, False, False, np.dtype(np.uint64), 1, 8, ()) if found.is_pointer else found
            for tag, (function, declared) in enumerate(translation.variables, 1)
            if declared == name.rpartition("::")[2] and (function == owner or variable.count is None)
            for found in answers.get(tag, [])
        }
        types = {found for found in types if found.size * math.prod(found.shape) == variable.size}
        yield variable.name, CVariable(name, variable.space, types.pop() if len(types) == 1 else None)
