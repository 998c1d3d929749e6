"""`kernelwise.onnxruntime`, with no fallback."""

import builtins
import pickle
import threading
import time

import numpy as np
import pytest
from onnx_graphs import node, normal
from sessions import cases
from sessions.cases import CPU, W, X, adder, serialised, with_values, written

import kernelwise as kw
import kernelwise.onnxruntime as ort
from kernelwise.core import settings
from kernelwise.dispatch.calls import size_history
from kernelwise.frontends.onnx.model import Model
from kernelwise.onnxruntime import real_package
from kernelwise.onnxruntime.capi import onnxruntime_pybind11_state as errors


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    monkeypatch.setattr(real_package, "allows_fallback", False)


def session_with(model=None, **values):
    return ort.InferenceSession(model or adder(), with_values(ort.SessionOptions(), **values))


@pytest.mark.parametrize("name", cases.ANSWERS)
def test_answer(name, tmp_path):
    cases.check_answer(name, ort, tmp_path)


@pytest.mark.parametrize("name", cases.FAULTS)
def test_a_fault_has_onnx_runtimes_class(name, tmp_path):
    class_name, call = cases.FAULTS[name]
    with pytest.raises(
        getattr(errors, class_name, None) or getattr(builtins, class_name)
    ) as caught:
        call(ort, tmp_path)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy).__name__, str(copy)) == (class_name, str(caught.value))


def test_what_is_not_supported_is_named():
    custom = serialised([node("Mine", ["x"], ["y"], domain="org.mine")], {"x": [1]})
    with pytest.raises(errors.NotImplemented, match=r"NOT_IMPLEMENTED .*org\.mine"):
        ort.InferenceSession(custom)
    with pytest.raises(errors.NotImplemented, match="CUDAExecutionProvider"):
        ort.InferenceSession(adder(), providers=["CUDAExecutionProvider"])
    for name, value in {"enable_profiling": True, "optimized_model_filepath": "a.onnx"}.items():
        with pytest.raises(errors.NotImplemented, match=name):
            session_with(**{name: value})
    with pytest.raises(errors.NotImplemented, match=r"ep\.context_enable"):
        cases.run(ort, {}, method=("add_session_config_entry", "ep.context_enable", "1"))
    (run_options := ort.RunOptions()).add_active_adapter(object())
    with pytest.raises(errors.NotImplemented, match="add_active_adapter"):
        session_with().run(None, {"x": X}, run_options)


def test_a_missing_provider_yields_to_the_cpus():
    with pytest.warns(UserWarning, match="'CoreMLExecutionProvider' is not in available") as caught:
        session = ort.InferenceSession(adder(), providers=["CoreMLExecutionProvider", CPU])
    assert (session.engine, session.get_providers(), len(caught)) == ("kernelwise", [CPU], 1)
    assert caught[0].filename == __file__
    for providers in ([3], [(CPU,)], {CPU}):
        with pytest.raises(ValueError, match="provider"):
            ort.InferenceSession(adder(), providers=providers)


def test_a_session_keeps_the_options_that_it_was_made_with():
    options = with_values(ort.SessionOptions(), intra_op_num_threads=1)
    session = ort.InferenceSession(adder(), options)
    options.intra_op_num_threads = 2
    options.add_free_dimension_override_by_name("n", 5)
    session.set_providers([CPU])
    assert session.get_session_options().intra_op_num_threads == 1
    assert session.get_inputs()[0].shape == ["n", 3]


def test_an_initializer_is_overridden_for_one_run_and_never_in_another_file(tmp_path):
    session, other = (ort.InferenceSession(written(tmp_path, adder(True))) for _ in range(2))
    for feed, expected in [({"w": -W}, X - W), ({}, X + W), ({"w": 2 * W}, X + 2 * W)]:
        np.testing.assert_array_equal(other.run(["y"], {"x": X} | feed)[0], expected)
    written(tmp_path, adder())
    with pytest.raises(errors.Fail, match="has changed since loading"):
        session.run(None, {"x": X, "w": W})


def test_a_seed_repeats_the_draws_of_later_sessions(monkeypatch):
    monkeypatch.setattr("kernelwise.frontends.onnx.python_steps.random_keys._default_seed", None)
    nodes = [node("RandomNormalLike", ["x"], [name]) for name in "yz"]

    def draws(seed):
        ort.set_seed(seed)
        session = ort.InferenceSession(serialised(nodes, {"x": X}, None, ("y", "z")))
        return [y.tobytes() for _ in range(2) for y in session.run(None, {"x": X})]

    assert draws(1) == draws(1) and len({*draws(1), *draws(2)}) == 8


def test_no_bound_output_is_written_if_one_does_not_fit():
    y = np.zeros_like(X)
    with pytest.raises(RuntimeError, match=r"'z' is float32\[2, 3\], but float32\[1, 3\]"):
        cases.bound(ort, {"x": X}, {"y": y, "z": X[:1].copy()})
    assert not y.any()


@pytest.mark.parametrize("threads", [1, 3])
def test_the_thread_count_is_obeyed_by_one_entry_of_the_call_cache(threads, four_cores):
    session, x = session_with(intra_op_num_threads=threads), np.ones((1 << 20, 3), "f4")
    for _ in range(5):
        session.run(None, {"x": x})
        with kw.config(threads=2):  # the session's own count goes first
            session.run(None, {"x": x})
    assert session._sess.model._entry_count() == 1 and settings.current().threads == 4
    seen = []
    session._sess.model.run = lambda *_: seen.append(settings.current().threads)
    session.run(None, {"x": x})
    with kw.config(threads=2):
        session.run(None, {"x": x})
    assert seen == [threads] * 2


def test_a_run_never_stops_to_better_its_program(monkeypatch):
    monkeypatch.setattr("kernelwise.dispatch.calls.general_program.SECONDS_PER_STEP", 1e-7)
    monkeypatch.setattr(size_history, "_EXACT_PAYBACK", 1)
    session, model, chosen = session_with(), kw.load_onnx(adder()), []
    for contender in (session, model):
        before = kw.stats().programs_chosen
        for _ in range(500):
            contender.run(None, {"x": X})
        chosen.append(kw.stats().programs_chosen - before)
    assert chosen[0] == 1 < chosen[1]


def test_threads_that_need_one_program_plan_it_once(monkeypatch):
    plan = Model._plan

    def slowly(*arguments):
        time.sleep(0.05)
        return plan(*arguments)

    monkeypatch.setattr(Model, "_plan", slowly)
    session, barrier, results = session_with(), threading.Barrier(8), {}
    inputs = [normal(rows, 3, seed=n) for n, rows in enumerate([1, 1, 1, 5, 5, 6, 7, 8])]
    before = kw.stats().programs_chosen

    def request(number):
        barrier.wait()
        (results[number],) = session.run(["y"], {"x": inputs[number]})

    threads = [threading.Thread(target=request, args=(number,)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert kw.stats().programs_chosen - before == 2  # an extent of 1 has its own
    for number, x in enumerate(inputs):
        np.testing.assert_array_equal(results[number], x + W)
