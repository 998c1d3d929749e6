"""Guards on what a function has read, as data: the tuples that native/reads.c checks.

Each read takes a value from a source, which may be an earlier read, and checks it. A value that is
absent is `MISSING`, so a guard can expect that too.
"""

from typing import Any, NamedTuple

MISSING = NotImplemented

# The sources. `KNOWN` is the key itself, `VARIABLE` is in a frame, which is a dict of cells, and
# `CONTEXT` is a context variable's value. The others start from the read numbered `parent`.
KNOWN, VARIABLE, ITEM, ATTRIBUTE, LENGTH, KEYS, CONTEXT = range(7)

# The checks. `EQUAL` needs the same type too. A `NUMBER` has the expected type and fills two words.
# An `ARRAY` has the expected dtype, rank and writeable flag. Its words are its address, its extents
# and its strides.
IDENTICAL, EQUAL, TYPE, NUMBER, ARRAY = range(5)


class Read(NamedTuple):
    source: int
    parent: int
    key: Any
    check: int
    expected: Any
