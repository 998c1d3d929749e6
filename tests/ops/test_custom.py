import numpy as np
import pytest
from tuning.kit import expects_a_failure

import kernelwise as kw

from support import assert_same


@pytest.mark.parametrize(
    "declined", [(np.ones(3), "other"), (np.ones((3, 3)), "plain")], ids=["option", "shape"]
)
@expects_a_failure
def test_a_body_that_declines_one_call_stays_the_reference_for_others(declined):
    @kw.op
    def double(x, mode):
        if mode != "plain" or x.ndim > 1:
            raise NotImplementedError
        return x * 2

    with kw.config(registry=kw.Registry("own")):
        with pytest.raises(kw.NoKernelError, match="no reference"):
            double(*declined)
        assert_same(double(np.ones(3), "plain"), np.full(3, 2.0))
        double.kernel(lambda x, mode: x * 3, name="wrong")
        assert_same(double(np.ones(5), "plain"), np.full(5, 2.0))
