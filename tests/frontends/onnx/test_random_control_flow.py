"""Random models that mix shapes, data, branches and loops, against the same steps in Python."""

import pickle
from itertools import count
from random import Random

import numpy as np
import pytest
from onnx_graphs import parsed
from sampling import sweep

import kernelwise as kw

CONSTANTS = {"zero": [0], "one": [1], "five": [5], "pair": [3, 4]}


class Writer:
    """Writes a graph as text. Each value is a list of ints, and a number is a list of one."""

    def __init__(self, seed):
        self.draw, self.names = Random(seed), (f"v{n}" for n in count())

    def block(self, lists, numbers, length, depth):
        """Gives the text, a function that runs it on a dict of values, and the names in scope."""
        lists, numbers, lines, steps = list(lists), list(numbers), [], []
        for _ in range(length):
            y, (a, b), (m, n) = next(self.names), *(self.recent(x) for x in (lists, numbers))
            kinds = ["plain"] * 5 + ["if", "if", "loop"] * (depth > 0)
            make = getattr(self, f"write_{self.draw.choice(kinds)}")
            text, step, is_number = make(y, a, b, m, n, (lists, numbers, 3, depth - 1))
            lines.append(text)
            steps.append((y, step))
            (numbers if is_number else lists).append(y)

        def run(values):
            for name, step in steps:
                values[name] = step(values)
            return values

        return "\n".join(lines), run, lists, numbers

    def recent(self, names):
        return self.draw.choices(names, [n**2 for n in range(1, len(names) + 1)], k=2)

    def write_plain(self, y, a, b, m, n, _):
        return self.draw.choice(
            [
                (f"{y} = Shape({a})", lambda v: [len(v[a])], True),
                (f"{y} = Add({m}, {n})", lambda v: [v[m][0] + v[n][0]], True),
                (f"{y}t = ReduceSum({a}) {y} = Mod({y}t, five)", lambda v: [sum(v[a]) % 5], True),
                (f"{y} = Add({a}, {m})", lambda v: [x + v[m][0] for x in v[a]], False),
                (f"{y} = Concat<axis = 0>({a}, {m})", lambda v: v[a] + v[m], False),
                (f"{y} = Slice({a}, zero, {m})", lambda v: v[a][: v[m][0]], False),
                (f"{y} = Expand({m}, {n})", lambda v: v[m] * v[n][0], False),
                (f"{y} = Identity({b})", lambda v: v[b], False),
            ]
        )

    def write_if(self, y, a, b, m, n, inner):
        is_number, texts, runs = self.draw.random() < 0.4, [], []
        for side in ("then", "else"):
            text, run, *names = self.block(*inner)
            result = self.recent(names[is_number])[0]
            texts.append(f"{side}_branch = g () => ({result}) {{ {text} }}")
            runs.append(lambda v, run=run, result=result: run(dict(v))[result])
        text = f"{y}c = Less({m}, {n}) {y} = If({y}c) <{', '.join(texts)}>"
        return text, lambda v: runs[v[m] >= v[n]](v), is_number

    def write_loop(self, y, a, b, m, n, inner):
        lists, numbers, *rest = inner
        text, run, made, _ = self.block([*lists, f"{y}v"], [*numbers, f"{y}i"], *rest)
        result = self.recent(made)[0]

        def step(values):
            carried = values[a]
            for trip in range(values[m][0] % 5):
                carried = run(values | {f"{y}v": carried, f"{y}i": [trip]})[result]
            return carried

        body = f"g (int64[1] {y}i, bool {y}c, {y}v) => ({y}c, {result}) {{ {text} }}"
        return f"{y}n = Mod({m}, five) {y} = Loop({y}n, , {a}) <body = {body}>", step, False


@sweep(1 / 25)
@pytest.mark.parametrize("seed", range(300))
def test_a_random_model(seed, simd):
    writer = Writer(seed)
    text, run, lists, numbers = writer.block(["pair", "x"], ["one", "k"], 9, 2)
    outputs = list(dict.fromkeys([*lists[-2:], *writer.recent(lists), numbers[-1]]))
    weights = ", ".join(f"int64[{len(x)}] {n} = {{{str(x)[1:-1]}}}" for n, x in CONSTANTS.items())
    proto = parsed(f"g (int64[n] x, int64[1] k) => ({', '.join(outputs)}) <{weights}> {{ {text} }}")
    model = kw.load_onnx(proto)
    # A stored flow calls regions that are made again from the stripped model.
    again = pickle.loads(pickle.dumps(model))
    assert again is not model and again.loaded.flow == model.loaded.flow
    for turn, (length, k) in enumerate([(3, 2), (4, 3), (0, 1), (7, 0), (1, 4), (5, 2)]):
        feed = {"x": np.arange(length) * 3 % 7, "k": np.array([k])}
        values = run(CONSTANTS | {name: x.tolist() for name, x in feed.items()})
        results = (again if turn == 5 else model).run(None, feed)
        assert [x.tolist() for x in results] == [values[name] for name in outputs]
        arrays = [*results, *feed.values()]
        assert not any(np.shares_memory(x, y) for n, x in enumerate(arrays) for y in arrays[:n])
