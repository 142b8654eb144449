"""Reads which commands a container runs, through Kubernetes' $(VAR) and through scripts given to `sh -c`.

It is no shell: it follows no branch and runs nothing. What it cannot know, such as a Secret's value, stays as written.
"""

import re
from collections.abc import Iterator

from gpuslice.core.rawjson import Json, mapping, sequence

# In characters. Every word and expansion costs some more, so that no manifest can make reading slow.
_BUDGET = 100_000
_STEP = 16
_DEEPEST = 4
_SHELLS = ("sh", "bash", "ash", "dash", "zsh")
_KUBERNETES_VARIABLE = re.compile(r"\$\$|\$\(([\w.-]++)\)")
_SHELL_VARIABLE = re.compile(r"\\(.)|\$(\w++|[@*])|\$\{(\w++|[@*])(?::?-([^${}]*+))?\}", re.DOTALL)
_PIECE = r"""'[^']*+'?|"(?:[^"\\]|\\.)*+"?|(?:\$\([^()]*+\)|\\.|[^\s;&|()'"\\])++"""
_PIECES = re.compile(_PIECE, re.DOTALL)
_TOKENS = re.compile(rf"#[^\n]*+|[0-9]?[<>]&[0-9-]|(?P<end>[;&|()\n])|(?P<word>(?:{_PIECE})++)", re.DOTALL)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*+)=")


class TooLongError(Exception):
    """The commands are longer than admission has time to read."""


def text_of(value: object) -> str:
    """A field that should be a string. A custom kind may hold a number there, or anything else."""
    return str(value) if isinstance(value, str | int | float) else ""


def strings(container: Json, field: str) -> list[str]:
    return [*map(text_of, sequence(container, field))]


def program_of(word: str) -> str:
    return word.rpartition("/")[2]


class CommandReader:
    """Reads the containers of one pod, within one budget. Raises TooLongError once that is spent."""

    def __init__(self) -> None:
        self._left = _BUDGET

    def commands(self, container: Json, entrypoint: tuple[str, ...] = ()) -> list[list[str]]:
        """Each command as its words. `entrypoint` stands in where the container has no `command`."""
        variables: dict[str, str] = {}
        for variable in map(mapping, sequence(container, "env")):
            name = self._spend(text_of(variable.get("name")))
            if variable.get("valueFrom"):
                variables.pop(name, None)
            else:
                variables[name] = self._as_kubelet(text_of(variable.get("value")), variables)
        written = [*(strings(container, "command") or entrypoint), *strings(container, "args")]
        return list(self._unwrap([self._as_kubelet(word, variables) for word in written], variables, _DEEPEST))

    def _spend(self, text: str) -> str:
        self._left -= len(text) + _STEP
        if self._left < 0:
            raise TooLongError
        return text

    def _as_kubelet(self, text: str, variables: dict[str, str]) -> str:
        def value(found: re.Match[str]) -> str:
            return self._spend(variables.get(found[1], found[0]) if found[1] else "$")

        return _KUBERNETES_VARIABLE.sub(value, self._spend(text))

    def _unwrap(self, words: list[str], variables: dict[str, str], depth: int) -> Iterator[list[str]]:
        """The command itself, or the commands of the script that it hands to a shell."""
        if depth and words[:1] == ["eval"]:
            yield from self._script(" ".join(words[1:]), variables, depth - 1)
        elif depth and (at := _script_position(words)) is not None:
            # The word after the script is its $0.
            arguments = words[at + 2 :]
            given = {str(number): word for number, word in enumerate(words[at + 1 :][:10])}
            given |= dict.fromkeys("@*", " ".join(arguments))
            yield from self._script(words[at], variables | given, depth - 1)
        elif words:
            yield words

    def _script(self, script: str, variables: dict[str, str], depth: int) -> Iterator[list[str]]:
        words: list[str] = []
        for token in _TOKENS.finditer(script.replace("\\\n", "") + "\n"):
            self._spend("")
            if token["end"]:
                yield from self._unwrap(words, variables, depth)
                words = []
            elif not (word := token["word"]):
                continue
            elif words in ([], ["export"]) and (assignment := _ASSIGNMENT.match(word)):
                variables[assignment[1]] = self._as_shell(word[assignment.end() :], variables)
            elif word.startswith("$") or word in ('"$@"', '"${@}"'):
                words += map(self._spend, self._as_shell(word, variables).split())
            else:
                words.append(self._as_shell(word, variables))

    def _as_shell(self, word: str, variables: dict[str, str]) -> str:
        """The word without its quotes, and with the variables that are known."""

        def value(found: re.Match[str]) -> str:
            escaped, plain, braced, default = found.groups()
            return self._spend(escaped or variables.get(plain or braced, found[0] if default is None else default))

        def unquoted(piece: re.Match[str]) -> str:
            text = piece[0]
            if text.startswith("'"):
                return text.strip("'")
            return _SHELL_VARIABLE.sub(value, text[1:].removesuffix('"') if text.startswith('"') else text)

        return _PIECES.sub(unquoted, word)


def _script_position(words: list[str]) -> int | None:
    """Where the script is in a command such as `tini -- bash -o pipefail -ec SCRIPT`."""
    shell = next((at for at, word in enumerate(words) if program_of(word) in _SHELLS), len(words))
    takes_script = False
    for at in range(shell + 1, len(words)):
        if words[at].startswith("-"):
            takes_script |= "c" in words[at] and not words[at].startswith("--")
        elif not re.fullmatch("-[a-z]*o", words[at - 1]):
            return at if takes_script else None
    return None
