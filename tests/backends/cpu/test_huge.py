import numpy as np

import kernelwise as kw


def test_more_than_two_to_the_31_elements(simd):
    rows = 2**15 + 1
    column, row = (np.arange(n).astype(np.uint8) for n in (rows, 2**16))
    result = kw.add(column[:, None] * np.uint8(3), row)
    assert result.size > 2**31
    flat = result.reshape(-1)
    kw.add(flat, 1, out=flat)
    for index in (0, rows // 2, rows - 2, rows - 1):
        np.testing.assert_array_equal(result[index], row + np.uint8((3 * index + 1) % 256))
