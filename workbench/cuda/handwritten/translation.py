"""The texts that NVRTC is given: the user's files without host code, line for line, and a prelude."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count, pairwise

from workbench.cuda.handwritten import libraries, probe, unset_variables
from workbench.cuda.handwritten.declarations import Declaration, declared_name, split_at_commas
from workbench.cuda.handwritten.defines import Defines
from workbench.cuda.handwritten.files import CudaSource, SourceFile, included
from workbench.cuda.handwritten.host_code import HostDeviceSplit
from workbench.cuda.handwritten.selection import KernelHead
from workbench.cuda.handwritten.tokens import (
    CppToken,
    Edit,
    apply_edits,
    blank,
    identifiers,
    line_at,
    tokenize,
)

PRELUDE = "workbench-prelude.h"
_SPACES = {"__shared__", "__constant__", "__device__", "__managed__"}
_TYPE_WORDS = {"void", "bool", "char", "short", "int", "long", "unsigned", "float", "double", "__restrict__"}
_LIBRARY_SETTING = re.compile(r"_|NDEBUG|CUDA|CUB_|CCCL_|THRUST_|LIBCU")

# With nvcc, the host's compiler sets these. A file may refuse to compile for a system that it does not know.
_SYSTEM_MACROS = ("__linux__", "__linux", "__unix__", "__unix")

# Mangled names of what is private to a namespace hold the file's first external name, or else the process's
# id. Then PTX from the disk cache would not name the same kernel as machine code that is compiled later.
_FIRST_EXTERNAL = 'extern "C" __device__ void workbench_first() {}'


class Translation:
    """A source made ready for NVRTC. It depends on the words of `defines`, not on their numbers."""

    def __init__(self, source: CudaSource, defines: Defines, roots: tuple[str, ...]) -> None:
        self.source, self._defined = source, [name for name, _ in defines]
        self._originals = {file.name: file.text for file in source.files}
        roots += tuple(identifiers(" ".join(source.options)))
        self._split = split = HostDeviceSplit(self._originals, dict(defines), roots)
        self._kernel_words = split.with_macros_for({"__global__"})
        aliases = (d for found in split.device.values() for d in found if d.kind == "type" and not d.members)
        floats = split.with_macros_for({"float", "double"}) - split.qualifiers
        self._float_types = floats.union(*(d.names for d in aliases if not floats.isdisjoint(d.words)))
        self.missing_headers: list[str] = []
        self.cuda_headers: list[str] = []
        self.variables: list[tuple[str, str]] = []  # the function and name of each that is probed
        self.unset_names: list[str] = []  # the local variables that are declared with no value, by tag
        self.heads = [head for file in source.files for head in self._heads(file)]
        self.host_names = {  # where each is declared
            name: (file, line_at(self._originals[file], declaration.tokens[0].start))
            for file, declarations in split.host.items()
            for declaration in declarations
            if declaration.kind in ("function", "variable")
            for name in declaration.names
            if name in split.mentioned
        }
        host_code = (declaration for declarations in split.host.values() for declaration in declarations)
        self.host_words = {token.text for declaration in host_code for token in declaration.tokens}
        edits = {file.name: [*self._directives(file), *self._host_code(file)] for file in source.files}
        self.texts = {name: apply_edits(text, edits[name]) for name, text in self._originals.items()}
        self.probed_texts = {
            name: apply_edits(text, [*edits[name], *self._questions(name), *self._marks(name)])
            for name, text in self._originals.items()
        }
        self._stand_ins = self._find_stand_ins()
        self.needs_cuda_headers = bool(self.cuda_headers) or "#include" in self._stand_ins
        # NVRTC starts sooner without its declarations of textures and the runtime's API.
        uses_runtime = any(re.match(r"cuda[A-Z]|tex\w*D|surf|texture", word) for word in split.mentioned)
        self.is_minimal = not uses_runtime and not self.needs_cuda_headers

    def support(self, defines: Defines) -> dict[str, str]:
        """The headers that are not the user's, by name."""
        system = [(name, "1") for name in _SYSTEM_MACROS if name in self._split.mentioned]
        macros = {name: f"#undef {name}\n#define {name} {body}\n" for name, body in (*system, *defines)}
        marks = unset_variables.HEADER * bool(self.unset_names)
        first = [_FIRST_EXTERNAL] * any("namespace" in text for text in self.texts.values())
        prelude = [*first, probe.HEADER, marks, self._stand_ins, "".join(macros.values())]
        headers = {PRELUDE: "\n".join(prelude)}
        # CUDA's headers must not see defines such as T or BLOCK_THREADS, which are their own names too.
        hidden = [name for name in macros if name in _SYSTEM_MACROS or not _LIBRARY_SETTING.match(name)]
        for header in self.cuda_headers:
            lines = [f"#undef {name}\n" for name in hidden]
            lines += [f"#include <{part}>\n" for part in libraries.headers_for(header, self._split.mentioned)]
            headers |= libraries.replaced_parts(header)
            headers[_wrapper_for(header)] = "".join([*lines, *(macros[name] for name in hidden)])
        return headers

    def _directives(self, file: SourceFile) -> Iterator[Edit]:
        own = dict(file.includes)
        for directive, header in included(file.text):
            if header in own:
                line = f'#include "{own[header]}"'
            elif libraries.is_device_header(header):
                line = f'#include "{_wrapper_for(header)}"'
                self.cuda_headers.append(header)
            elif header:
                line = ""
                self.missing_headers += [header] * (not libraries.is_standard_header(header))
            else:
                line = '#error write this header\'s name in "" or <>'
            yield directive.start, directive.end, line
        undefined = set()
        for directive in tokenize(file.text)[1]:
            name = "".join(identifiers(directive.rest)[:1])
            if directive.keyword == "line" or directive.keyword.isdigit():
                yield directive.start, directive.end, ""  # errors and faults count the lines of this text
            elif directive.keyword == "undef":
                undefined.add(name)
            elif directive.keyword == "define" and name in self._defined:
                refusal = f"#error {name} is given in defines, but the source undefines it and sets it again"
                yield directive.start, directive.end, refusal if name in undefined else ""

    def _host_code(self, file: SourceFile) -> Iterator[Edit]:
        for declaration in self._split.host[file.name]:
            yield from blank(file.text, declaration.tokens[0].start, declaration.tokens[-1].end)
        waiting = list(self._split.device[file.name])
        for declaration in filter(self._is_float_constant, waiting):
            # nvcc lets one such constant be computed from another. NVRTC does so only if they are constexpr.
            token = declaration.outline[declaration.words.index("const")]
            yield token.start, token.end, "constexpr"
        for declaration in waiting:
            waiting += declaration.members
            if declaration.kind == "function" and not self._split.is_qualified(declaration):
                # nvcc lets constant expressions in device code call the host's constexpr functions.
                for token in declaration.outline:
                    if token.text == "constexpr":
                        yield token.start, token.end, "__device__ constexpr"
                    elif token.text == "__host__" and "constexpr" in declaration.words:
                        yield token.start, token.end, ""

    def _is_float_constant(self, declaration: Declaration) -> bool:
        if declaration.kind != "variable" or "=" not in (words := declaration.words):
            return False
        head = set(words[: words.index("=")]) - {"static", *declaration.names}
        return len(head) == 2 and "const" in head and not self._float_types.isdisjoint(head)

    def _heads(self, file: SourceFile) -> Iterator[KernelHead]:
        def spelled(tokens: Sequence[CppToken]) -> str:
            gaps = [" " * (a.end < b.start) for a, b in pairwise(tokens)]
            return "".join(token.text + gap for token, gap in zip(tokens, [*gaps, ""]))

        restricts = self._split.with_macros_for({"__restrict__", "__restrict"})
        for found in self._split.device[file.name]:
            if found.kind != "function" or self._kernel_words.isdisjoint(found.words):
                continue
            name, bracket, arguments = spelled(found.full_name).partition("<")
            if not found.names[0].isidentifier() or found.names[0] in self._split.macros:
                continue  # a macro makes its name, which only the PTX tells
            items = split_at_commas(found.parameters)
            names = [declared_name(item) if len(item) > 1 else "" for item in items]
            after_template = found.outline[found.words.index("template") + 1] if found.is_template else None
            first, last = (line_at(file.text, found.tokens[at].start) for at in (0, -1))
            yield KernelHead(
                name="::".join([*found.scope, name.strip()]),
                template=spelled(found.tokens[: found.tokens.index(after_template)])
                if after_template
                else "",
                signature=spelled(found.parameters),
                parameter_names=tuple("" if name in _TYPE_WORDS else name for name in names),
                restricted=tuple(
                    at for at, item in enumerate(items) if any(token.text in restricts for token in item)
                ),
                instance=(bracket + arguments) * (found.tokens[-1].text == ";"),
                lines=range(first, last + 1),
            )

    def _questions(self, file: str) -> Iterator[Edit]:
        """A question to the compiler after each declaration of variables in device memory."""
        for declaration in self._split.device[file]:
            is_function = declaration.kind == "function"
            for statement in _variable_declarations(declaration):
                questions = ""
                for name in filter(None, map(declared_name, split_at_commas(statement[:-1]))):
                    self.variables.append((declaration.names[0] if is_function else "", name))
                    questions += probe.ask_variable(len(self.variables), name)
                yield statement[-1].start, statement[-1].end, f";{questions}"

    def _marks(self, file: str) -> Iterator[Edit]:
        """A mark after each declaration of local variables with no value."""
        if not {"-G", "--device-debug"}.isdisjoint(self.source.options):
            return  # unoptimized code hides nothing
        excluded = self._split.with_macros_for(unset_variables.OTHER_STATEMENTS)
        waiting = list(self._split.device[file])
        for declaration in waiting:
            waiting += declaration.members
            if declaration.kind != "function" or "constexpr" in declaration.words:
                continue
            for end, names in unset_variables.declared_unset(declaration.tokens, excluded):
                names = [name for name in names if name not in self._split.macros]
                marks = map(unset_variables.mark, count(len(self.unset_names)), names)
                yield end.end, end.end, "".join(marks)
                self.unset_names += names

    def _find_stand_ins(self) -> str:
        split = self._split
        device = [declaration for declarations in split.device.values() for declaration in declarations]
        declared = {name for d in device if not d.scope and "::" not in d.words for name in d.names}
        code = [" ".join(token.text for token in declaration.tokens) for declaration in device]
        code += [body for name, body in split.macros.items() if name in split.mentioned]
        text = "\n".join(code)
        in_std = set(re.findall(r"(?<!cuda :: )(?<!cuda::)\bstd\s*::\s*(\w+)", text))
        if "using namespace std" in text:  # only templates and calls can be told from the user's variables
            in_std |= set(re.findall(r"(?<![:.] )\b(\w+_\w+(?= <)|(?:swap|clamp)(?= \())", text)) - declared
        declared |= set(re.findall(r"\b(?:const|constexpr) \w+ ([A-Z]\w+) =", text))
        implied = libraries.implied_headers(split.mentioned - declared) if self.missing_headers else ()
        return "\n".join([*implied, *libraries.stand_ins(split.mentioned, declared, in_std)])


def _wrapper_for(header: str) -> str:
    return f"workbench-{header.replace('/', '-')}"


def _variable_declarations(declaration: Declaration) -> Iterator[Sequence[CppToken]]:
    tokens = declaration.tokens
    if declaration.kind == "function":
        start = None
        for at, token in enumerate(tokens):
            if token.text == "__shared__":
                start = at
            elif token.text in ("{", "}", ";") and start is not None:
                yield from [tokens[start : at + 1]] * (token.text == ";")
                start = None
    elif not _SPACES.isdisjoint(declaration.words) and not declaration.is_template and tokens[-1].text == ";":
        yield tokens


@lru_cache(maxsize=32)
def _translate(source: CudaSource, defines: Defines, roots: tuple[str, ...]) -> Translation:
    return Translation(source, defines, roots)


def translate(source: CudaSource, defines: Defines, name: str | None) -> Translation:
    """The translation that serves these defines and this kernel's name, shared by a search's candidates."""
    words = tuple((macro, " ".join(["", *identifiers(body)])) for macro, body in defines)
    return _translate(source, words, tuple(identifiers(name or "")))
