"""The compiler's errors and warnings, on the user's own lines."""

import re
from typing import NamedTuple

from workbench.cuda.compiler import nvrtc_version
from workbench.cuda.handwritten import libraries
from workbench.cuda.handwritten.defines import Defines
from workbench.cuda.handwritten.files import TEXT_NAME, CudaSource
from workbench.cuda.handwritten.tokens import identifiers, line_of_unclosed_brace
from workbench.cuda.handwritten.translation import Translation
from workbench.display import Displayed
from workbench.errors import ArgumentError, Error, KernelError, SetupError
from workbench.extras import how_to_install

_MESSAGE = re.compile(
    r"^(\S.*?)\((\d+)\): (?:catastrophic )?(error|warning)(?: #[\w-]+)?: (.*)", re.MULTILINE
)
_ERRORS_SHOWN = 3


def _place(file: str, line: int) -> str:
    return f"line {line} of the CUDA" if file == TEXT_NAME else f"{file}, line {line}"


class CompilerMessage(NamedTuple):
    file: str
    line: int  # from 1
    text: str
    code: str  # the user's line; empty if the file is not theirs

    def __str__(self) -> str:
        return f"{_place(self.file, self.line)}: {self.text}" + f"\n    {self.code}" * bool(self.code)


class CompileError(KernelError, Displayed):
    """The user's CUDA does not compile. `line` counts from 1 in `file`, or is None if no line is to blame."""

    file: str = ""
    line: int | None = None
    source: str = ""  # the text of `file`
    messages: tuple[CompilerMessage, ...] = ()  # the errors that it quotes
    log: str = ""  # all that the compiler said


def messages(log: str, source: CudaSource, severity: str) -> list[CompilerMessage]:
    """The errors or the warnings. One inside a library is put at the user's line that led there, if known."""
    lines = {file.name: file.text.split("\n") for file in source.files}
    last = source.text.rstrip().count("\n") + 1
    log = log.replace("At end of source:", f"{source.file_name}({last}):")
    matches = list(_MESSAGE.finditer(log))
    found = []
    for match, end in zip(matches, [*(match.start() for match in matches[1:]), len(log)]):
        if match[3] != severity:
            continue
        users = [(file, line) for line, file in re.findall(r"at line (\d+) of (.*)", log[match.end() : end])]
        places = [(match[1], match[2]), *(users if severity == "error" else [])]
        file, line = next((place for place in places if place[0] in lines), places[0])
        code = "".join(lines.get(file, [])[int(line) - 1 : int(line)]).strip()[:200]
        found.append(CompilerMessage(file, int(line), match[4].strip().rstrip("."), code))
    return list(dict.fromkeys(found))


def _missing_header(header: str) -> SetupError:
    is_old = nvrtc_version()[0] < 13
    if header == libraries.CURAND:
        fix = f"run `pip install nvidia-curand{'-cu12' * is_old}`, and restart Python"
        return SetupError("include", f"<{header}>", "cuRAND is not installed", fix)
    fix = how_to_install("nvrtc12" if is_old else "nvrtc")
    return SetupError("include", f"<{header}>", "CUDA's headers are not installed", fix)


def explain(log: str, translation: Translation, defines: Defines) -> Error:
    """The error for a compilation that failed."""
    source = translation.source
    errors = messages(log, source, "error")
    if not errors and (option := re.search(r"(?:nvrtc: error|[Cc]ommand-line error[^:]*): (.*)", log)):
        fix = "see NVRTC's list of options, which is shorter than nvcc's"
        return ArgumentError("use the options", repr(list(source.options)), option[1].rstrip("."), fix)
    lacking = re.search(r'open source file "(.*)"', log)
    if lacking and (lacking[1] == libraries.CURAND or not libraries.has_cuda_headers()):
        return _missing_header(lacking[1])
    if any(error.text == 'expected a "}"' for error in errors):
        errors = _unclosed_braces(source) or errors  # the compiler blames whatever follows
    culprit = "the CUDA" if source.file_name == TEXT_NAME else source.file_name
    if errors:
        # An unknown type in a function's head gives obscure errors before the plain one.
        causes = [error for error in errors if error[:2] == errors[0][:2] and "is undefined" in error.text]
        first = (causes or errors)[0]
        others = [error for error in errors if error[:2] != first[:2]][: _ERRORS_SHOWN - 1]
        place = f"{_place(first.file, first.line)}: {first.code}".rstrip(": ")
        where = "\n".join([place, *map(str, others)])
        fix = _fix(first, translation, defines)
        error = CompileError("compile", culprit, first.text, fix, where)
        error.file, error.line = first.file, first.line if first.code else None
        error.source = next((file.text for file in source.files if file.name == first.file), "")
        error.messages = (first, *others)
    else:
        lines = [line.strip()[:300] for line in log.splitlines() if re.search("error|fatal", line)]
        error = CompileError("compile", culprit, "\n".join(lines[:_ERRORS_SHOWN]).rstrip(".") or log)
    error.log = log
    return error


def _unclosed_braces(source: CudaSource) -> list[CompilerMessage]:
    return [
        CompilerMessage(file.name, line, 'a "{" has no "}"', file.text.split("\n")[line - 1].strip()[:200])
        for file in source.files
        if (line := line_of_unclosed_brace(file.text))
    ]


def _fix(error: CompilerMessage, translation: Translation, defines: Defines) -> str:
    unknown = re.search(r'"(\w+)" is undefined|has no member "(\w+)"', error.text)
    name = (unknown[1] or unknown[2]) if unknown else ""
    if name in translation.host_names:
        file, line = translation.host_names[name]
        if any(re.search(rf"\btexture\s*<[^;]*\b{name}\b", each.text) for each in translation.source.files):
            return "CUDA 12 removed texture references: pass a pointer, and read it with __ldg"
        return f"{name} ({_place(file, line)}) is host code: mark it __device__, or pass it as an argument"
    if re.search("is undefined|must be a class or namespace|is not a template", error.text):
        if headers := ", ".join(dict.fromkeys(translation.missing_headers)):
            return f"if it comes from a header that was not found ({headers}), add its folder as an -I option"
        if name.isupper() or "size" in name:
            return f'declare it, or give it a value with defines={{"{name}": ...}}'
    for macro, body in defines:
        if macro in identifiers(error.code) and not unknown and error.text != 'expected a ";"':
            return f"note that `defines` replaces {macro} with `{body}` on this line"
    return ""
