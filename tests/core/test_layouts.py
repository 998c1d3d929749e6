import pytest

import kernelwise as kw


@pytest.mark.parametrize(
    ("name", "ndim", "channel_axis", "channels_first"),
    [
        ("NCL", 3, 1, True),
        ("NHWC", 4, 3, False),
        ("CHW", 3, 0, True),
        ("NCHW16c", 5, 1, False),
        ("XY", 2, None, False),
    ],
)
def test_properties(name, ndim, channel_axis, channels_first):
    layout = kw.Layout(name)
    assert (layout.ndim, layout.channel_axis, layout.channels_first) == (
        ndim,
        channel_axis,
        channels_first,
    )
    assert str(layout) == name
    assert layout == kw.Layout(name.lower()) == kw.Layout(layout) == name


def test_permutation():
    assert kw.Layout("NLC").permutation_to("NCL") == (0, 2, 1)
    assert kw.Layout("NCDHW").permutation_to(kw.Layout("NDHWC")) == (0, 2, 3, 4, 1)
    with pytest.raises(kw.LayoutError, match="NCHW and NCL"):
        kw.Layout("NCHW").permutation_to("NCL")


@pytest.mark.parametrize(
    "name", ["", "NCHH", "N,C", "NCHW0c", "HW8c", "NCß", "channels_last", 4, None]
)
def test_malformed(name):
    with pytest.raises(kw.LayoutError):
        kw.Layout(name)


@pytest.mark.parametrize(
    ("shape", "channels", "expected"),
    [
        ((32, 3, 224, 224), None, "NCHW"),
        ((1, 512, 7, 7), None, "NCHW"),
        ((32, 224, 224, 256), None, "NHWC"),
        ((1, 1080, 1920, 3), None, "NHWC"),
        ((2, 32, 16, 64, 64), None, "NCDHW"),
        ((8, 1, 16000), None, "NCL"),
        ((8, 100, 256), 256, "NLC"),
        ((1, 512, 3, 3), 512, "NCHW"),
        ((1, 512, 3, 3), None, None),
        ((1, 64, 64, 64), None, None),
        ((1, 64, 64, 64), 64, None),
        ((32, 3, 224, 224), 5, None),
        ((8, 100, 256), None, None),
        ((3, 3), None, None),
    ],
)
def test_inference(shape, channels, expected):
    assert kw.infer_layout(shape, channels) == expected
