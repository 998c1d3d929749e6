from collections import namedtuple
from typing import Any, NamedTuple

import numpy as np
import pytest

from kernelwise import _kwnative
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.arrays.sweep import Axis
from kernelwise.runtime.parameters import Deferred, Dynamic, Number, Static, Table, bind, split


class Row(NamedTuple):
    extent: Number
    strides: Dynamic[tuple[Any, ...]]
    unroll: int = 1


class Sizes(NamedTuple):
    first: Number
    nested: Any = None
    axes: Dynamic[tuple[Axis, ...]] = ()
    last: Number = None


def round_trip(parameters):
    signature, words = split(parameters)
    return bind(signature, words.__getitem__)


def table_of(count):
    return Table(tuple(Row(n, (10 * n, -n)) for n in range(count)))


def test_bind_gives_back_what_split_took_apart():
    sizes = Sizes(7, (Row(2, (3, 4), unroll=99), "relu"), (Axis(5, (-6, 0)),), 2**62)
    assert split(sizes)[1] == (7, 2, 3, 4, 5, -6, 0, 2**62)
    bound = round_trip(sizes)
    assert bound == sizes
    assert (type(bound), type(bound.nested[0]), type(bound.axes[0])) == (Sizes, Row, Axis)


def test_dynamic_numbers_stay_out_of_the_signature_but_their_count_does_not():
    assert split(Row(1, (2, 3)))[0] == split(Row(4, (5, 6)))[0] != split(Row(1, (2,)))[0]


@pytest.mark.parametrize(
    "holding",
    [
        lambda n: Row(1, (), unroll=n),
        lambda n: Row(1, (Static(n),)),
        lambda n: Sizes(1, (n, "relu")),
        lambda n: Sizes(1, namedtuple("Unannotated", "value")(n)),
    ],
)
def test_compiled_in_numbers_change_the_signature_and_take_no_word(holding):
    (one, words), (other, other_words) = split(holding(2)), split(holding(3))
    assert one != other and words == other_words == (1,)


def test_the_kernel_gets_static_numbers_and_none_as_they_are():
    signature, _ = split(Sizes(Static(4), Row(8, (Static(0), 16, None), unroll=2)))
    assert bind(signature, "word {}".format) == Sizes(4, Row("word 0", (0, "word 1", None), 2))


def test_tables_of_any_length_share_a_signature():
    assert len({split(Sizes(7, table_of(count), last=9))[0] for count in (1, 2, 30)}) == 1


@pytest.mark.parametrize("count", [1, 3])
def test_a_table_between_other_fields(count):
    table = table_of(count)
    bound = round_trip(Sizes(7, table, last=9))
    assert (bound.first, bound.nested.length, bound.last) == (7, count, 9)
    assert tuple(map(bound.nested.row, range(count))) == table.rows


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ((table_of(1), table_of(2)), "only one table"),
        ((Table(((table_of(1),),)),), "only one table"),
        ((table_of(0),), "needs rows"),
        ((Table((Row(1, (2,)), Row(1, (2, 3)))),), "same code"),
        ((Table((Row(1, (), unroll=1), Row(1, (), unroll=2))),), "same code"),
    ],
)
def test_malformed_tables_are_refused(parameters, message):
    with pytest.raises(AssertionError, match=message):
        split(parameters)


def test_deferred_words_are_read_each_time_they_are_asked_for():
    (signature, words), read = split(Sizes(7, Deferred(Row(2, (3,))), last=9)), []
    bound = bind(signature, lambda position: read.append(position) or words[position])
    assert (bound.first, bound.last, read) == (7, 9, [0, 3])
    assert bound.nested() == bound.nested() == Row(2, (3,))
    assert read == [0, 3, 1, 2, 1, 2]


def test_one_compiled_kernel_reads_tables_of_any_length():
    def copy_strides(k, _, sizes):
        table, later = sizes.nested
        for index in k.range(table.length):
            k.array(0, int64).store(index, table.row(index).strides[0] + later().extent)

    addresses = set()
    for count in (1, 4):
        sizes = Sizes(7, (table_of(count), Deferred(Row(count, ()))))
        launch, out = (
            make_launch(copy_strides, None, sizes, [(0, 0)], 1, 0, 1),
            np.zeros(count, "i8"),
        )
        _kwnative.Program(1, (), (), (launch,), (), False)(out)
        assert out.tolist() == [10 * n + count for n in range(count)]
        addresses.add(launch.function)
    assert len(addresses) == 1
