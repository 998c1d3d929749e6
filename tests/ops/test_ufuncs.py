import numpy as np
import pytest
import scipy.special
from lowered_rows import expression

from kernelwise.ops.elementwise_table import ELEMENTWISE
from kernelwise.ops.interpreter import interpret
from kernelwise.ops.ufuncs import row_of

from support import DTYPES, bfloat16, quietly, run_python

NUMPY = {ufunc for ufunc in vars(np).values() if isinstance(ufunc, np.ufunc)}
SCIPY = {ufunc for ufunc in vars(scipy.special).values() if row_of(ufunc)}


def test_the_ufuncs_of_numpy_that_have_no_row():
    elementwise = (ufunc for ufunc in NUMPY if not ufunc.signature and ufunc.nout == 1)
    assert {ufunc.__name__ for ufunc in elementwise if not row_of(ufunc)} == {"isnat", "spacing"}
    assert (row_of(np.power), row_of(np.abs), row_of(np.degrees)) == ("power", "abs", "rad2deg")


def test_a_name_is_not_enough():
    def add(a, b):
        return a - b

    assert len(SCIPY) == 11 and row_of(scipy.special.erf) == "scipy_erf"
    for other in scipy.special.log1p, np.frompyfunc(add, 2, 1), add, "add", [], None:
        assert row_of(other) is None


def test_scipy_is_not_imported():
    run_python(
        "import sys, numpy as np; from kernelwise.ops.ufuncs import row_of;"
        "assert row_of(np.spacing) is None and 'scipy' not in sys.modules"
    )


@pytest.mark.parametrize("dtype", [*(d for d in DTYPES if d != bfloat16), np.dtype("c8")], ids=str)
def test_the_reference_gives_what_the_ufunc_does(dtype):
    x = np.array([1, 2, 5], dtype)
    for ufunc in filter(row_of, NUMPY | SCIPY):
        for args in [(x,)] if ufunc.nin == 1 else [(x, x[::-1]), (x, 2)]:
            try:
                expected = quietly(ufunc, *args)
            except TypeError:
                with pytest.raises(TypeError):
                    expression(row_of(ufunc), *args)
                continue
            result = interpret(expression(row_of(ufunc), *args), args)
            assert result.dtype == expected.dtype, ufunc
            np.testing.assert_allclose(result, expected, rtol=1e-3, err_msg=ufunc.__name__)


def test_a_row_that_stands_in_for_another_exists():
    assert all(row.same_as in (None, *ELEMENTWISE) for row in ELEMENTWISE.values())
