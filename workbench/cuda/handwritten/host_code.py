"""Finds the host's part of a program, which NVRTC refuses.

Functions and variables with no CUDA qualifier belong to the host. Types and constants belong to it when no
device code mentions them, directly or through others.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from workbench.cuda.handwritten.declarations import Declaration, DeclarationReader
from workbench.cuda.handwritten.tokens import identifiers, tokenize

_DEVICE_QUALIFIERS = {"__global__", "__device__", "__constant__", "__shared__", "__managed__"}
_LIBRARY_QUALIFIERS = {"_CCCL_DEVICE", "_CCCL_HOST_DEVICE", "CUB_RUNTIME_FUNCTION"}
_DECLARING = {"struct", "class", "union", "enum", "typedef", "using", "namespace", "const", "constexpr"}
_CUDA_NAMESPACES = {"nvcuda", "wmma", "cooperative_groups", "cg", "cub", "cuda"}


class HostDeviceSplit:
    """The declarations of some files, as `device` and `host` lists for each file.

    `macros` are those defined outside the files, and `roots` are further names that device code needs.
    """

    def __init__(self, texts: Mapping[str, str], macros: Mapping[str, str], roots: Iterable[str]) -> None:
        self.macros = dict(macros)
        roots = list(roots)
        for text in texts.values():
            for directive in tokenize(text)[1]:
                if directive.keyword in ("if", "elif", "ifdef", "ifndef", "pragma"):
                    roots += identifiers(directive.rest)
                if directive.keyword == "define" and (match := re.match(r"(\w+)(.*)", directive.rest)):
                    self.macros[match[1]] = self.macros.get(match[1], "") + match[2]
        self.qualifiers = self.with_macros_for(_DEVICE_QUALIFIERS | _LIBRARY_QUALIFIERS)
        self._declaring = self.with_macros_for(_DECLARING | {"static_assert"})
        readers = {file: DeclarationReader(text, self.macros) for file, text in texts.items()}
        self._namespaces = _CUDA_NAMESPACES.union(*(reader.namespaces for reader in readers.values()))
        everything = [declaration for reader in readers.values() for declaration in reader.declarations]
        self.mentioned: set[str] = set()  # every word of the device code, and of the macros that it uses
        needed = self._needed(everything, roots)
        self.device = {file: [d for d in readers[file].declarations if d in needed] for file in texts}
        self.host = {file: [d for d in readers[file].declarations if d not in needed] for file in texts}
        for file, declarations in self.device.items():
            self.host[file] += [member for d in declarations for member in self._host_members(d)]

    def with_macros_for(self, words: set[str]) -> set[str]:
        """The words, and the macros whose expansions have one of them."""
        users = defaultdict(list)
        for name, body in self.macros.items():
            for word in identifiers(body):
                users[word].append(name)
        found, waiting = set(words), list(words)
        while waiting:
            more = set(users[waiting.pop()]) - found
            found |= more
            waiting += more
        return found

    def is_qualified(self, declaration: Declaration) -> bool:
        return not self.qualifiers.isdisjoint(declaration.words)

    def _is_host_function(self, declaration: Declaration) -> bool:
        words = declaration.words
        # Without its virtual functions a class would have another layout, so they are left to the compiler.
        stays = {"constexpr", "consteval", "virtual"}.intersection(words) or "=" in words[-2:]
        return declaration.kind == "function" and not self.is_qualified(declaration) and not stays

    def _is_host_macro(self, name: str) -> bool:
        """Whether a macro defines only functions of the host, as those that bind kernels to PyTorch do."""
        body = re.sub(r"^\([^)]*\)|\s*##\s*", "", self.macros.get(name, ""))
        made = DeclarationReader(body, self.macros).declarations
        return bool(made) and all(map(self._is_host_function, made))

    def _host_members(self, declaration: Declaration) -> Iterator[Declaration]:
        for member in declaration.members:
            yield from [member] if self._is_host_function(member) else self._host_members(member)

    def _is_always_needed(self, declaration: Declaration) -> bool:
        words = declaration.words
        if declaration.kind == "using namespace":
            return words[2:] == ["std"] or not self._namespaces.isdisjoint(words[2:4])
        if declaration.kind == "macro" and words[0] in self._declaring and not self._is_host_macro(words[0]):
            return True
        # A kernel inside another declaration follows a missing bracket, which the compiler must report.
        has_kernel = any(token.text == "__global__" for token in declaration.tokens)
        return declaration.kind == "assertion" or has_kernel or self.is_qualified(declaration)

    def _may_be_needed(self, declaration: Declaration) -> bool:
        if declaration.kind != "variable":
            return not self._is_host_function(declaration)
        words = declaration.words
        head = words[: words.index("=")] if "=" in words else words
        is_constant = not self._declaring.isdisjoint(head) and {"*", "string", "vector"}.isdisjoint(head)
        return is_constant or "constexpr" in head

    def _needed(self, declarations: list[Declaration], roots: Iterable[str]) -> set[Declaration]:
        declaring = defaultdict(list)
        for declaration in filter(self._may_be_needed, declarations):
            for name in declaration.names:
                declaring[name].append(declaration)
        needed: set[Declaration] = set()
        waiting = list(roots)

        def keep(declaration: Declaration) -> None:
            if declaration not in needed:
                needed.add(declaration)
                dropped = {token for member in self._host_members(declaration) for token in member.tokens}
                waiting.extend(token.text for token in declaration.tokens if token not in dropped)

        for declaration in declarations:
            is_free_operator = declaration.names == ["operator"] and "constexpr" in declaration.words
            if is_free_operator or self._is_always_needed(declaration):
                keep(declaration)
        while waiting:
            if (word := waiting.pop()) in self.mentioned:
                continue
            self.mentioned.add(word)
            body = self.macros.get(word, "")
            waiting += identifiers(body)
            if "##" in body:  # pasting can make any name that starts or ends with a word of the device code
                waiting.append("##")
            for declaration in declaring.get(word, ()):
                keep(declaration)
            if not waiting and "##" in self.mentioned:
                waiting += [name for name in declaring if self._may_be_pasted(name)]
        return needed

    def _may_be_pasted(self, name: str) -> bool:
        halves = ((name[:cut], name[cut:]) for cut in range(1, len(name)))
        is_new = name not in self.mentioned
        return is_new and any(len(half) > 2 and half in self.mentioned for pair in halves for half in pair)
