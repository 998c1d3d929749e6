"""Models whose weights lie beside them, as download tools leave them."""

from hashlib import sha256

import numpy as np
import onnx
import pytest
from huggingface_hub import file_download, try_to_load_from_cache
from huggingface_hub.utils import _shared_blobs
from onnx_graphs import normal, one_node

import kernelwise as kw

WEIGHT, COMMIT = normal(7), "c" * 40


def saved(folder, weight=WEIGHT):
    folder.mkdir()
    options = {"save_as_external_data": True, "location": "m.onnx_data", "size_threshold": 0}
    onnx.save(one_node("Add", weight, weight), folder / "m.onnx", **options)
    return folder / "m.onnx"


def in_the_hub_cache(source, cache, shared):
    """By the steps that `hf_hub_download` takes once it has a file's bytes."""
    repository = cache / "models--org--name"
    (repository / "blobs").mkdir(parents=True)
    (snapshot := repository / "snapshots" / COMMIT / "onnx").mkdir(parents=True)
    for path in source.parent.iterdir():
        content = path.read_bytes()
        blob = repository / "blobs" / sha256(content).hexdigest()
        blob.write_bytes(content)
        if path.name in shared:
            assert _shared_blobs.publish_blob_to_shared_store(
                blob_path=str(blob), xet_hash=blob.name, cache_dir=cache, expected_size=len(content)
            )
        file_download._create_symlink(str(blob), str(snapshot / path.name), path.name not in shared)
    return try_to_load_from_cache("org/name", "onnx/m.onnx", cache, COMMIT)


@pytest.mark.parametrize("shared", [[], ["m.onnx"], ["m.onnx_data"], ["m.onnx", "m.onnx_data"]])
def test_the_hugging_face_cache(tmp_path, shared):
    path = in_the_hub_cache(saved(tmp_path / "source"), tmp_path / "hub", shared)
    (tmp_path / "alias").symlink_to("hub")
    for each in (path, path.replace("/hub/", "/alias/")):
        np.testing.assert_array_equal(kw.load_onnx(each)(WEIGHT), WEIGHT * 2)


@pytest.mark.parametrize("location", ["../../../blobs/other", "{cache}/blobs/other", "link"])
def test_a_cached_model_still_cannot_name_other_files(tmp_path, location):
    source, cache = saved(tmp_path / "source"), tmp_path / "hub"
    proto = onnx.load(source, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location.format(cache=cache)
    source.write_bytes(proto.SerializeToString())
    path = in_the_hub_cache(source, cache, ["m.onnx"])
    for other in ("blobs/other", "models--org--name/blobs/other", "token"):
        (cache / other).write_bytes(WEIGHT.tobytes())
    (cache / path).with_name("link").symlink_to(cache / "token")
    with pytest.raises(kw.ModelError, match="outside the model's folder"):
        kw.load_onnx(path)


@pytest.mark.parametrize("weight", [WEIGHT, normal(1000)])
@pytest.mark.parametrize(
    ("pointer", "kind"),
    [
        (
            f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 28\n",
            "Git LFS",
        ),
        (f"/annex/objects/SHA256E-s28--{'0' * 64}\n", "git-annex"),
    ],
)
def test_a_pointer_in_place_of_the_data_is_named(tmp_path, weight, pointer, kind):
    path = saved(tmp_path / "clone", weight)
    path.with_name("m.onnx_data").write_text(pointer)
    with pytest.raises(kw.ModelError, match=f"'m.onnx_data' is a {kind} pointer"):
        kw.load_onnx(path)
