"""Nodes of ONNX Runtime's own domain, with seeded random attributes and inputs."""

from typing import NamedTuple

import numpy as np
from onnx import helper
from onnx_graphs import declared, model_of, node


class Case(NamedTuple):
    op: str
    inputs: list  # with None for one that is left out
    attributes: dict = {}  # noqa: RUF012
    outputs: str = "f"  # a dtype's code for each, or a space for one that is left out
    weights: tuple = ()  # the inputs that the model holds

    @property
    def feed(self):
        given = enumerate(self.inputs)
        return {f"x{n}": x for n, x in given if x is not None and n not in self.weights}

    def model(self, shapes=None):
        """`shapes` declares some inputs, by position, in place of their own shapes."""
        names = ["" if x is None else f"x{n}" for n, x in enumerate(self.inputs)]
        results = [code.strip() and f"y{n}" for n, code in enumerate(self.outputs)]
        domain = "" if self.op == "SimplifiedLayerNormalization" else "com.microsoft"
        fed = self.feed | {f"x{n}": (self.inputs[n].dtype, x) for n, x in (shapes or {}).items()}
        return with_microsoft_ops(
            [node(self.op, names, results, "it", domain=domain, **self.attributes)],
            fed,
            {names[n]: self.inputs[n] for n in self.weights if names[n]},
            [declared(y, (code, None)) for y, code in zip(results, self.outputs, strict=True) if y],
        )


def with_microsoft_ops(*arguments):
    model = model_of(*arguments)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def pick(draw, *choices):
    return choices[draw.integers(len(choices))]


def floats(draw, *shape):
    return draw.standard_normal(shape, np.float32)


def maybe(draw, *shape):
    return pick(draw, None, floats(draw, *shape))


def sizes(draw, count):
    return draw.choice([1, 2, 3, 5, 17], count).tolist()


def some(draw, **attributes):
    return {name: value for name, value in attributes.items() if draw.integers(2)}


def gelu(draw):
    x = 3 * floats(draw, *sizes(draw, pick(draw, 1, 2, 3)))
    return pick(
        draw,
        Case("Gelu", [x]),
        Case("BiasGelu", [x, floats(draw, x.shape[-1])]),
        Case("FastGelu", [x, maybe(draw, x.shape[-1])]),
        Case("QuickGelu", [x], some(draw, alpha=pick(draw, 1.0, 0.7))),
    )


def fused_matmul(draw):
    rows, depth, columns, *batch = sizes(draw, pick(draw, 3, 4, 5))
    inputs, attributes = [], some(draw, alpha=0.3)
    for side, matrix in ("A", [rows, depth]), ("B", [depth, columns]):
        swaps, moves = pick(draw, 0, 1), pick(draw, 0, 1) if batch else 0
        first, last = matrix[::-1] if swaps else matrix
        inputs.append(floats(draw, *([first, *batch] if moves else [*batch, first]), last))
        attributes |= {f"trans{side}": swaps, f"transBatch{side}": moves}
    return Case("FusedMatMul", inputs, attributes)


def fused_gemm(draw):
    name, *numbers = pick(
        draw,
        *(["Relu"], ["Tanh"], ["Sigmoid"], ["Softplus"], ["Softsign"], ["Elu", "alpha"]),
        *(["LeakyRelu", "alpha"], ["ThresholdedRelu", "alpha"], ["Selu", "alpha", "gamma"]),
        *([each, "alpha", "beta"] for each in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")),
    )
    attributes = {f"activation_{each}": draw.uniform(0.1, 1) for each in numbers}
    attributes |= some(draw, alpha=0.5, beta=2.0, transA=1, transB=1) | {"activation": name}
    return Case("FusedGemm", [floats(draw, 6, 6), floats(draw, 6, 6), maybe(draw, 6)], attributes)


def fused_conv(draw):
    name, *numbers = pick(
        draw,
        *(["Relu"], ["Tanh"], ["Sigmoid"], ["LeakyRelu", 0.2]),
        *(["Clip", -1.0, 2.0], ["HardSigmoid", 0.3, 0.4]),
    )
    groups = pick(draw, 1, 2)
    attributes = {"activation": name, "pads": [1] * 4, "group": groups}
    attributes |= {"activation_params": numbers} if numbers else {}
    inputs = [floats(draw, 2, 4, 5, 6), floats(draw, 6, 4 // groups, 3, 3) / 4, maybe(draw, 6)]
    return Case("FusedConv", [*inputs, maybe(draw, 2, 6, 5, 6)], attributes, weights=(1, 2))


def simplified_norm(draw):
    x, axis = floats(draw, *sizes(draw, 3)), pick(draw, -1, 1)
    attributes = {"axis": axis} | some(draw, epsilon=0.1)
    return Case("SimplifiedLayerNormalization", [x, floats(draw, *x.shape[axis:])], attributes)


def skip_norm(draw):
    shape = [*sizes(draw, pick(draw, 1, 2)), width := pick(draw, 7, 32)]
    skip = pick(draw, shape, shape[-2:], [1, *shape[1:]] if shape[2:] else shape)
    inputs = [floats(draw, *shape), floats(draw, *skip), floats(draw, width), maybe(draw, width)]
    rest = some(draw, epsilon=0.1), pick(draw, "f", "f  f", "ffff")
    if draw.integers(2):
        return Case("SkipSimplifiedLayerNormalization", inputs, *rest)
    return Case("SkipLayerNormalization", [*inputs, maybe(draw, width)], *rest)


def embed_norm(draw):
    batch, length = sizes(draw, 2)

    def ids(count, rows=batch):
        return draw.integers(count, size=(rows, length), dtype=np.int32)

    segment_ids, segments = pick(draw, (None, None), (ids(2), floats(draw, 2, 12)))
    inputs = [ids(30), segment_ids, floats(draw, 30, 12), floats(draw, 20, 12), segments]
    inputs += [floats(draw, 12), floats(draw, 12), pick(draw, None, ids(3))]
    inputs.append(pick(draw, None, ids(20), ids(20, 1)))
    outputs = pick(draw, "fi", "fif")
    return Case("EmbedLayerNormalization", inputs, some(draw, epsilon=0.1), outputs, (2, 3, 4))


def angles(draw, rows, half):
    turns = draw.uniform(0, 7, (rows, half)).astype(np.float32)
    return [np.cos(turns), np.sin(turns)]


def rotary(draw):
    (batch, heads, length), width = sizes(draw, 3), pick(draw, 8, 12, 32)
    attributes = pick(
        draw, {}, {"num_heads": heads}, {"num_heads": heads, "rotary_embedding_dim": 4}
    )
    x = floats(draw, *pick(draw, [batch, length, heads * width], [batch, heads, length, width]))
    positions = pick(draw, np.int64([3]), draw.integers(24, size=(batch, length)))
    caches = angles(draw, 24, attributes.get("rotary_embedding_dim", width) // 2)
    return Case("RotaryEmbedding", [x, positions, *caches], attributes | some(draw, interleaved=1))


def _masks(draw, batch, heads, queries, keys):
    """A mask and a bias. Adding -10000 to a whole row would leave few of its scores' digits."""
    ends = draw.integers(1, keys + 1, batch)
    flags = draw.integers(-1, 3, (batch, queries, keys))
    flags[..., 0] = 1
    attributes = some(draw, scale=0.4, unidirectional=1, mask_filter_value=-3.0)
    masks = [ends, flags, flags[:, 0], np.r_[ends, np.zeros(2 * batch + 2)]]
    if "mask_filter_value" in attributes:
        masks += [np.r_[ends, draw.integers(0, ends)], flags[:, 0] * 0, ends - 1]
    mask = pick(draw, None, *map(np.int32, masks))
    bias = maybe(draw, pick(draw, 1, batch), pick(draw, 1, heads), queries, keys)
    return mask, bias, attributes | {"num_heads": heads}


def attention(draw):
    batch, heads, length, before = sizes(draw, 4)
    past, outputs = pick(
        draw, (None, "f"), (None, "ff"), (floats(draw, 2, batch, heads, before, 8), "ff")
    )
    mask, bias, attributes = _masks(
        draw, batch, heads, length, length + before * (past is not None)
    )
    hidden = [8 * heads] * 3
    if outputs == "f" and draw.integers(2):
        attributes["qkv_hidden_sizes"] = hidden = [8 * heads, 8 * heads, 5 * heads]
    inputs = [floats(draw, batch, length, 9), floats(draw, 9, sum(hidden)) / 3]
    inputs += [floats(draw, sum(hidden)), mask, past, bias if past is None else None]
    return Case("Attention", inputs, attributes, outputs, pick(draw, (), (1, 2)))


def multi_head_attention(draw):
    batch, heads, queries, keys, before = sizes(draw, 5)
    form = pick(draw, "self", "cross", "cached", "past")
    keys = keys if form in ("cross", "cached") else queries
    before, width = (
        before if form == "past" else 0,
        pick(draw, 8, 5 if form in ("self", "cross") else 8),
    )
    mask, bias, attributes = _masks(draw, batch, heads, queries, before + keys)
    mask = None if mask is not None and mask.shape == (2 * batch,) else mask  # only in Attention
    inputs = [floats(draw, batch, queries, heads * 8)]
    for n in 8, width:
        shape = (heads, keys, n) if form == "cached" else (keys, heads * n)
        inputs.append(floats(draw, batch, *shape))
    inputs += [maybe(draw, heads * (16 + width)), mask, bias]
    inputs += [floats(draw, batch, heads, before, 8) for _ in range(2 * bool(before))]
    outputs = pick(draw, "fff", "ffff", "fff" if before else "f") if form != "cached" else "f"
    return Case("MultiHeadAttention", inputs, attributes, outputs)


def group_query_attention(draw):
    phase = pick(draw, "prompt", "token", "token", "chunk", "shared")
    (batch, queries, before), key_heads, width = (
        sizes(draw, 3),
        pick(draw, 1, 2),
        pick(draw, 16, 32),
    )
    heads = key_heads * pick(draw, 1, 3)
    batch = batch if phase in ("prompt", "token") else 1
    queries, before = 1 if phase == "token" else queries, 0 if phase == "prompt" else before
    total, new = before + queries, 0 if phase == "shared" else queries
    lengths = draw.integers(1 if phase == "prompt" else queries, total + 1, batch)
    lengths[0] = pick(draw, total, lengths[0])
    past = pick(draw, total - new, total - new, total + 3)
    attributes = {"num_heads": heads, "kv_num_heads": key_heads}
    attributes |= some(draw, scale=0.4, softcap=1.5, rotary_interleaved=1, do_rotary=1)
    attributes |= pick(draw, {}, {}, {"local_window_size": pick(draw, 1, 2, 4)}, {"causal": 0})
    if phase == "prompt" and "local_window_size" in attributes:
        lengths[:] = total  # ONNX Runtime's kernels differ on the window of a padding's query
    attributes |= pick(draw, {}, {}, {}, {"smooth_softmax": 1})
    inputs = [floats(draw, batch, queries, heads * width)]
    inputs += [floats(draw, batch, new, key_heads * width) for _ in "kv"]
    if new and draw.integers(2):
        inputs = [np.concatenate(inputs, 2), None, None]
    inputs += [floats(draw, batch, key_heads, past, width) for _ in "kv"]
    inputs += [np.int32(lengths - 1), np.array(total, np.int32)]
    if "do_rotary" in attributes:
        inputs += angles(draw, 60, pick(draw, 8, width // 2))
        inputs.append(pick(draw, None, draw.integers(20, size=(batch, queries))))
    inputs += [None] * (10 - len(inputs))
    inputs.append(maybe(draw, pick(draw, 1, batch), pick(draw, 1, heads), queries, total))
    inputs.append(pick(draw, None, None, floats(draw, heads)))
    return Case("GroupQueryAttention", inputs, attributes, "fff")


def decoder(layers=2, heads=4, key_heads=2, width=16, words=50, weight=None):
    """A Llama as ONNX Runtime's model builder writes it, with weights `weight(name, *shape)`."""
    draw, hidden, nodes = np.random.default_rng(0), heads * width, []
    turns = np.arange(512)[:, None] * 1e5 ** (-np.arange(0, width, 2) / width)
    weights = {"cos": np.float32(np.cos(turns)), "sin": np.float32(np.sin(turns))}
    weights |= {"axis": np.int64([1]), "one": np.int64(1)}

    def add(op, *inputs, outputs=None, **attributes):
        outputs = outputs or [f"v{len(nodes)}"]
        domain = "com.microsoft" if op.startswith(("Skip", "Group")) else ""
        nodes.append(node(op, inputs, outputs, f"n{len(nodes)}", domain=domain, **attributes))
        return outputs[0]

    def held(name, *shape):
        weights[name] = weight(name, *shape) if weight else floats(draw, *shape) / shape[0] ** 0.5
        return name

    def project(x, name, rows, columns):
        return add("MatMul", x, held(name, rows, columns))

    def skip_norm(x, skip, name):
        outputs = [f"{name} normal", "", "", f"{name} sum"]
        inputs = x, skip, held(name, hidden)
        add("SkipSimplifiedLayerNormalization", *inputs, outputs=outputs, epsilon=1e-5)
        return outputs[::3]

    last = add("Cast", add("Sub", add("ReduceSum", "attention_mask", "axis"), "one"), to=6)
    total = add("Cast", add("Gather", add("Shape", "attention_mask"), "one"), to=6)
    stream = add("Gather", held("embedding", words, hidden), "input_ids")
    x = add("SimplifiedLayerNormalization", stream, held("0.norm", hidden), epsilon=1e-5)
    inputs = {"input_ids": ("q", ["batch", "length"]), "attention_mask": ("q", ["batch", "total"])}
    outputs, inner = ["logits"], hidden * 8 // 3
    for n in range(layers):
        past, present = ([f"{kind}.{n}.{x}" for x in "kv"] for kind in ("past", "present"))
        inputs |= {name: ["batch", key_heads, "past", width] for name in past}
        outputs += present
        packed = project(x, f"{n}.qkv", hidden, hidden + 2 * key_heads * width)
        options = {"num_heads": heads, "kv_num_heads": key_heads, "do_rotary": 1}
        operands = packed, "", "", *past, last, total, "cos", "sin"
        x = add("GroupQueryAttention", *operands, outputs=[f"{n}.heads", *present], **options)
        x, stream = skip_norm(project(x, f"{n}.o", hidden, hidden), stream, f"{n}.middle")
        gate, up = (project(x, f"{n}.{name}", hidden, inner) for name in ("gate", "up"))
        x = add("Mul", add("Mul", gate, add("Sigmoid", gate)), up)
        x, stream = skip_norm(project(x, f"{n}.down", inner, hidden), stream, f"{n + 1}.norm")
    add("MatMul", x, held("head", hidden, words), outputs=["logits"])
    return with_microsoft_ops(nodes, inputs, weights, outputs)


def generate(session, ids, mask, tokens):
    """The outputs for a prompt, and then for each column of the tokens."""
    ports = session.get_inputs()[2:]
    cache = [np.zeros((len(ids), x.shape[1], 0, x.shape[3]), np.float32) for x in ports]
    for token in [*tokens.T[..., None], None]:
        feed = {port.name: x for port, x in zip(ports, cache, strict=True)}
        yield (outputs := session.run(None, feed | {"input_ids": ids, "attention_mask": mask}))
        ids, mask, cache = token, np.pad(mask, [(0, 0), (0, 1)], constant_values=1), outputs[1:]
