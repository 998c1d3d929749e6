"""A model with control flow starts from the cache as any other does."""

import json

import onnx
from frontends.onnx.test_control_flow import HALVING, STRETCHING
from onnx_graphs import parsed
from runtime.test_warm_start import SLOW_IMPORTS, among

from support import run_python

SCRIPT = """
    import json, sys
    halving, stretching = (kw.load_onnx("{folder}/" + name) for name in ("a.onnx", "b.onnx"))
    x = np.full({length}, 4, "f4")
    results = [*halving(np.array(9), x), *stretching(x)]
    modules = [*sys.modules]
    print(json.dumps([[y.tolist() for y in results], kw.stats().programs_chosen, modules]))
"""


def test_a_warm_start_plans_nothing_and_can_still_plan_a_new_region(tmp_path):
    for name, text in {"a.onnx": HALVING, "b.onnx": STRETCHING}.items():
        onnx.save(parsed(text), tmp_path / name)

    def start(length):
        cache = {"KERNELWISE_CACHE_DIR": str(tmp_path / "cache"), "KERNELWISE_PROGRAM_CACHE_MB": ""}
        output = run_python(SCRIPT.format(folder=tmp_path, length=length), **cache)
        (y, totals, stretched, _), chosen, modules = json.loads(output)
        assert (y, totals) == ([1] * length, [2, 2])
        count = 4 * length
        assert stretched == [*range(count), *[1] * (count + 1), *[count] * length]
        return chosen, among(modules, SLOW_IMPORTS)

    assert start(3)[0]
    assert start(3) == (0, [])
    start(4)  # by now the loop has seen that the length varies
    assert start(9) == (0, [])
    assert start(1)[0]
