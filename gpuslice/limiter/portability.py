"""Checks that a built library can be preloaded into every program of any image with glibc 2.17 or later."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection, GNUVerSymSection
from elftools.elf.sections import SymbolTableSection

from gpuslice.limiter.build import PREBUILT

OLDEST_GLIBC = (2, 17)

# A small image may have no more of glibc than these.
_IN_EVERY_IMAGE = re.compile(r"libc\.so\.6|ld-linux-.*")


def faults(library: Path) -> list[str]:
    """Returns what would keep `library` from loading in some image, or make it run in a program without CUDA."""
    with library.open("rb") as file:
        elf = ELFFile(file)
        return [*_foreign_libraries(elf), *_late_versions(elf), *_constructors(elf)]


def _foreign_libraries(elf: ELFFile) -> Iterator[str]:
    for section in elf.iter_sections():
        if isinstance(section, DynamicSection):
            for tag in section.iter_tags("DT_NEEDED"):
                if not _IN_EVERY_IMAGE.fullmatch(name := tag.needed):  # type: ignore[attr-defined]
                    yield f"it links {name}, which an image may lack"


def _late_versions(elf: ELFFile) -> Iterator[str]:
    for section in elf.iter_sections():
        if isinstance(section, GNUVerNeedSection):
            for needed, versions in section.iter_versions():
                for version in versions:
                    number = re.fullmatch(r"GLIBC_(\d+)\.(\d+)(\.\d+)?", version.name)
                    if not number or (int(number[1]), int(number[2])) > OLDEST_GLIBC:
                        users = ", ".join(_symbols_of_version(elf, version["vna_other"])) or "the loader"
                        yield f"it needs {version.name} of {needed.name}, for {users}"


def _symbols_of_version(elf: ELFFile, index: int) -> list[str]:
    versions = elf.get_section_by_name(".gnu.version")
    assert isinstance(versions, GNUVerSymSection)
    return [symbol.name for symbol in versions.iter_symbols() if symbol["ndx"] == index]


def _constructors(elf: ELFFile) -> Iterator[str]:
    constructors, symbols = elf.get_section_by_name(".init_array"), elf.get_section_by_name(".dynsym")
    assert isinstance(symbols, SymbolTableSection)
    # The compiler's start files, which are what asks for __cxa_finalize, add an entry that does nothing.
    idle = 1 if symbols.get_symbol_by_name("__cxa_finalize") else 0
    if constructors is not None and constructors["sh_size"] // (elf.elfclass // 8) > idle:
        yield "it has a constructor, which every process would run"


if __name__ == "__main__":
    # The image's build runs this on the library that it has just compiled.
    if found := faults(PREBUILT):
        sys.exit("\n  ".join([f"gpuslice: {PREBUILT} is not portable; build with another BASE:", *found]))
