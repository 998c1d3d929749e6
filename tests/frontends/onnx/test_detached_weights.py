import tracemalloc
from unittest.mock import Mock

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from xxhash import xxh3_128_hexdigest

from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx import detached_weights, files, reader

from support import ordinary

WEIGHTS = {
    "small": ordinary((3,)),
    "large": ordinary((70, 90)),
    "unused": ordinary((5000,), seed=1),
    "larger": np.arange(-100_000, 100_000),
}


def content():
    tensors = [numpy_helper.from_array(array, name) for name, array in WEIGHTS.items()]
    tensors.insert(1, helper.make_tensor("typed", TensorProto.FLOAT, [6000], range(6000)))
    names = [tensor.name for tensor in tensors if tensor.name != "unused"]
    outputs = [helper.make_empty_tensor_value_info(name) for name in names]
    graph = helper.make_graph([], "weights", [], outputs, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    return model.SerializeToString()


def constants(source):
    try:
        parsed, digest, detached = files.parse(source, True)
        assert digest == xxh3_128_hexdigest(source)
        loaded = reader.read(parsed, None, detached=detached)
    except ModelError as error:
        return str(error)
    return {name: (a.dtype, a.shape, a.tobytes()) for name, a in loaded.constants.items()}


@pytest.mark.parametrize("by_path", [False, True])
def test_weights_are_copied_once(tmp_path, by_path):
    source = content()
    (tmp_path / "m.onnx").write_bytes(source)
    tracemalloc.start()
    parsed, digest, detached = files.parse(tmp_path / "m.onnx" if by_path else source, True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * len(source) and parsed.ByteSize() < 30_000 and [*detached] == [2, 3, 4]
    assert digest == xxh3_128_hexdigest(source)
    raw, found = detached[4], reader.read(parsed, None, detached=detached).constants
    assert np.shares_memory(raw, found["larger"]) and not detached
    np.testing.assert_array_equal(found["typed"], np.arange(6000, dtype="f4"), strict=True)
    for name in ("small", "large", "larger"):
        np.testing.assert_array_equal(found[name], WEIGHTS[name], strict=True)


def test_damaged_and_merged_files_read_as_protobuf_reads_them(monkeypatch):
    whole, random = content(), np.random.default_rng(0)
    names = [whole.index(name.encode()) for name in WEIGHTS]
    sources = [whole + whole, whole[:-3], whole[: len(whole) // 2], whole + b"\xfb\x01\xfc\x01"]
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[max(0, random.choice(names) + random.integers(-14, 14))] = random.integers(256)
        sources.append(bytes(damaged))
    for source in sources:
        found = constants(source)
        with monkeypatch.context() as patch:
            patch.setattr(detached_weights, "detach", Mock(side_effect=detached_weights.Unreadable))
            assert found == constants(source)
