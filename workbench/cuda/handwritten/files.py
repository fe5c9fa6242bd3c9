"""A user's CUDA and the headers that it includes, read once into a value that needs no disk."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from workbench.cuda.handwritten.libraries import is_device_header, is_standard_header
from workbench.cuda.handwritten.tokens import Directive, tokenize
from workbench.errors import ArgumentError

MAX_BYTES = 16 << 20  # of one file
TEXT_NAME = "kernel.cu"  # what the compiler calls CUDA that came as text, whose author knows of no such file
_FILE_NAME = re.compile(r"[^\n;{}#]*\.(cu|cuh|ptx|c|cc|cpp|h|hpp|txt)", re.IGNORECASE)
_OPTION_WITH_VALUE = re.compile(
    r"(-I|--include-path|-include|--pre-include|-D|--define-macro|-U|--undefine-macro|--?std|--?maxrregcount)"
    r"[= ]?(.*)",
    re.DOTALL,
)
_NOT_THE_USERS = re.compile(r"--?(arch|gpu-architecture|code|gencode|dlto|dlink-time-opt|optix-ir)\b")


@dataclass(frozen=True)
class SourceFile:
    name: str  # what the compiler calls it: relative, and in plain ASCII
    text: str = field(repr=False)
    includes: tuple[tuple[str, str], ...] = ()  # for each of its own headers, as written and by its `name`


@dataclass(frozen=True)
class CudaSource:
    """CUDA C++ with its own headers and its options. It can be hashed and pickled."""

    files: tuple[SourceFile, ...]  # the main one first
    options: tuple[str, ...]  # without -I, whose headers are among the files

    @property
    def text(self) -> str:
        return self.files[0].text

    @property
    def file_name(self) -> str:
        return self.files[0].name

    def with_text(self, text: str | os.PathLike[str]) -> "CudaSource":
        """The same with another main file. It keeps the headers that were read, and reads any new ones."""
        main, *headers = self.files
        edited, *found = read_source(text).files
        includes = tuple((dict(edited.includes) | dict(main.includes)).items())
        added = [file for file in found if file.name not in {known.name for known in self.files}]
        return CudaSource((SourceFile(main.name, edited.text, includes), *headers, *added), self.options)

    @property
    def digest(self) -> str:
        """A hash of the contents that is the same in every process."""
        contents = [(file.name, file.text, file.includes) for file in self.files]
        return sha256(repr((contents, self.options)).encode()).hexdigest()


def read_text(source: str | os.PathLike[str], language: str = "CUDA") -> str:
    """A file's text, or the given text, with Unix line ends and no byte-order mark."""

    def refusal(reason: str, fix: str) -> ArgumentError:
        culprit = repr(os.fspath(source)) if isinstance(source, os.PathLike) else f"the {language}"
        return ArgumentError("read", culprit, reason, fix)

    if isinstance(source, os.PathLike):
        text = _read_file(Path(source))
    elif not isinstance(source, str):
        raise refusal(f"it is of type {type(source).__name__}", "pass the text as a str, or a pathlib.Path")
    elif _FILE_NAME.fullmatch(source.strip()):
        raise refusal(f"{source!r} is a file's name, not code", f"pass pathlib.Path({source.strip()!r})")
    else:
        text = re.sub(r"\r\n?", "\n", source.removeprefix("\ufeff")).encode(errors="replace").decode()
    if not text.strip():
        raise refusal("it is empty", f"pass {language} with a kernel in it")
    if "\0" in text:
        raise refusal("it has NUL bytes, so it is not UTF-8 text", "save the source as UTF-8")
    return text


def _read_file(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        fix = f"check the path, which starts from {os.getcwd()} unless it is absolute"
        raise ArgumentError("read", repr(str(path)), reason.lower(), fix) from None
    if len(text) > MAX_BYTES:
        raise ArgumentError("read", repr(str(path)), f"it is over {MAX_BYTES >> 20} MB", "pass a source file")
    return text


def read_source(source: str | os.PathLike[str], options: Iterable[str] = ()) -> CudaSource:
    """Read CUDA and its own headers: those beside it (for text, in the working directory) or under -I."""
    text = read_text(source)
    if [token.text for token in tokenize(text)[0][:2]] == [".", "version"]:
        raise ArgumentError("read", "the CUDA", "it is PTX", "pass it to wb.from_ptx")
    main = Path(source if isinstance(source, os.PathLike) else TEXT_NAME).absolute()
    folders, forced, kept = [], [], []
    for flag, value in _split_options(options):
        if flag in ("-I", "--include-path"):
            folders.append(Path(value).expanduser())
        elif flag in ("-include", "--pre-include"):
            forced.append(value)
        elif flag in ("-std", "--std") and value in ("c++03", "c++11"):
            kept.append("--std=c++14")  # the oldest that probe.py can be written in
        else:
            kept.append(flag + "=" * (flag not in ("-D", "-U") and bool(value)) + value)
    names = {main.resolve(): _plain(main.name)}
    waiting = [(main, text)]

    def find(header: str, beside: Path, is_quoted: bool = True) -> str | None:
        # CUDA's headers must match NVRTC, and a program called `vector` is not the standard header.
        is_library = is_device_header(header) or is_standard_header(header)
        roots = [beside] * is_quoted + ([] if is_library and not is_quoted else [*folders, main.parent])
        for path in (root / header.replace("\\", "/") for root in roots):
            if os.path.isfile(path):
                if path.resolve() not in names:
                    name = "/".join(_plain(part) for part in re.split(r"[/\\]", header) if part.strip("."))
                    while name in names.values():
                        name = f"other/{name}"
                    names[path.resolve()] = name
                    waiting.append((path, _read_file(path)))
                return names[path.resolve()]
        return None

    for header in forced:
        if not (name := find(header, Path.cwd())):
            raise ArgumentError("include", repr(header), "there is no such file", "check the option's path")
        kept.append(f"--pre-include={name}")
    files = []
    for path, content in waiting:  # it grows as headers are found
        headers = {header: f'"{header}"' in content for _, header in included(content)}
        found = [(h, name) for h, is_quoted in headers.items() if (name := find(h, path.parent, is_quoted))]
        files.append(SourceFile(names[path.resolve()], content, tuple(found)))
    return CudaSource(tuple(files), tuple(kept))


def included(text: str) -> Iterator[tuple[Directive, str]]:
    """Each `#include` with its header. That is empty if a macro names it, and has no single value here."""
    directives = tokenize(text)[1]
    for directive in directives:
        if directive.keyword == "include":
            target = directive.rest
            if target.isidentifier():
                definitions = [d.rest.split(maxsplit=1) for d in directives if d.keyword == "define"]
                values = [words[-1] for words in definitions if words[:1] == [target]]
                target = values[0] if len(values) == 1 else ""
            match = re.match(r'"([^"]+)"|<([^>]+)>', target)
            yield directive, (match[1] or match[2]) if match else ""


def _plain(name: str) -> str:
    """A name that is safe for NVRTC, which takes one that starts with - for an option."""
    return re.sub(r"^-|[^\w.+ -]", "_", name, flags=re.ASCII)


def _split_options(options: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each option as its flag and value, if it is one whose value may be the next word, or else whole."""
    fix = 'pass a list of NVRTC\'s options, such as ["--use_fast_math", "-Iinclude"]'
    if isinstance(options, str | bytes | dict) or not isinstance(options, Iterable):
        raise ArgumentError("use the options", repr(options), "they are not a list", fix)
    words = iter(options)
    for option in words:
        if not isinstance(option, str) or not option.startswith("-") or not option.isprintable():
            raise ArgumentError("use the option", repr(option), "an option is text that starts with -", fix)
        if _NOT_THE_USERS.match(option):
            reason = "the target decides what code is made"
            raise ArgumentError("use the option", repr(option), reason, "leave it out, and pass `target=`")
        if match := _OPTION_WITH_VALUE.fullmatch(option):
            if not (value := match[2] or str(next(words, ""))) or not value.isprintable():
                raise ArgumentError("use the option", repr(option), "it has no value", fix)
            yield match[1], value
        else:
            yield option, ""
