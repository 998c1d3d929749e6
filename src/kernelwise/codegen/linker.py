"""Links a kernel's ELF object into a flat image: its code, then its constants.

The image's first byte is the entry point. It refers to nothing outside itself, and runs at any
address that is a multiple of 4,096. The relocations are those of the x86-64 and AArch64 ELF ABIs
that LLVM emits for one position-independent function.
"""

import struct
from typing import NamedTuple

from kernelwise.codegen.language.builder import SYMBOL

_PAGE = 4096
_X86_64, _AARCH64 = 62, 183
_SYMTAB, _RELA, _NOBITS = 2, 4, 8
_WRITABLE, _ALLOCATED = 1, 2

# These are R_X86_64_PC32 and _PLT32, and R_AARCH64_PREL32.
_RELATIVE_WORDS = {(_X86_64, 2), (_X86_64, 4), (_AARCH64, 261)}
_ADRP = (_AARCH64, 275)
# These are R_AARCH64_ADD_ABS_LO12_NC and _LDSTn_ABS_LO12_NC, with the unit of each one's offset.
_PAGE_OFFSET_UNITS = {277: 1, 278: 1, 284: 2, 285: 4, 286: 8, 299: 16}


class LinkError(RuntimeError):
    """The generated code cannot run as a flat image. This is a fault of the kernel's generator."""


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def _relocated(word: int, machine: int, kind: int, place: int, target: int) -> int:
    """The 32-bit `word` at `place`, changed to refer to `target`."""
    if (machine, kind) in _RELATIVE_WORDS:
        return (target - place) % 2**32
    if (machine, kind) == _ADRP:
        pages = (target // _PAGE - place // _PAGE) % 2**21
        return word & ~0x60FFFFE0 | (pages & 3) << 29 | (pages >> 2) << 5
    if machine == _AARCH64 and kind in _PAGE_OFFSET_UNITS:
        offset, rest = divmod(target % _PAGE, _PAGE_OFFSET_UNITS[kind])
        if rest:
            raise LinkError(f"a kernel loads a misaligned constant at offset {target}")
        return word & ~(0xFFF << 10) | offset << 10
    raise LinkError(f"a kernel needs the unknown relocation {kind} of ELF machine {machine}")


def link(elf: bytes) -> bytes:
    if elf[:6] != b"\x7fELF\x02\x01":
        raise LinkError("a kernel's object code is not 64-bit little-endian ELF")
    machine, table, entry_size, count = struct.unpack_from("<18xH20xQ10xHH", elf)
    sections = [
        _Section(*struct.unpack_from("<IIQQQQIIQQ", elf, table + number * entry_size))
        for number in range(count)
    ]

    def content(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    (symbol_table,) = (section for section in sections if section.kind == _SYMTAB)
    names = content(sections[symbol_table.link])
    symbols = [
        (names[name : names.index(0, name)].decode(), section, value)
        for name, section, value in struct.iter_unpack("<I2xHQ8x", content(symbol_table))
    ]
    if undefined := [name for name, section, _ in symbols if name and not section]:
        raise LinkError(f"a kernel refers to the undefined symbol {', '.join(undefined)}")
    entry = next((number for name, number, value in symbols if (name, value) == (SYMBOL, 0)), None)
    if entry is None:
        raise LinkError(f"no section starts with the function {SYMBOL}")

    image, starts = bytearray(), {}
    for number in sorted(range(count), key=lambda number: number != entry):
        section = sections[number]
        if not (section.flags & _ALLOCATED and section.size):
            continue
        if section.flags & _WRITABLE or section.kind == _NOBITS or section.alignment > _PAGE:
            raise LinkError("a kernel has data that is writable, or aligned to more than a page")
        image += bytes(-len(image) % max(1, section.alignment))
        starts[number] = len(image)
        image += content(section)

    for section in sections:
        if section.kind == _RELA and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content(section)):
                _, number, value = symbols[symbol]
                place, target = starts[section.info] + offset, starts[number] + value + addend
                (word,) = struct.unpack_from("<I", image, place)
                struct.pack_into("<I", image, place, _relocated(word, machine, kind, place, target))
    return bytes(image)
