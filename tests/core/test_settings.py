import asyncio
import threading

import pytest
import threadpoolctl

import kernelwise as kw
from kernelwise.core import settings

from support import run_python

pytestmark = pytest.mark.usefixtures("four_cores")


@pytest.fixture(autouse=True)
def process_settings(monkeypatch):
    monkeypatch.setattr(settings, "_process", None)


def threads():
    return settings.current().threads


def test_config_outranks_set_config_outranks_the_environment(monkeypatch):
    assert threads() == 4
    for name, value, expected in [
        ("OMP_NUM_THREADS", "3,2", 3),
        ("KERNELWISE_NUM_THREADS", "1", 1),
    ]:
        monkeypatch.setenv(name, value)
        settings.reread_environment()
        assert threads() == expected
    kw.set_config(threads=2)
    with kw.config(threads=3), kw.config(kernel="simd*"):
        assert threads() == 3
    assert threads() == 2
    with kw.config(threads=1000):
        assert threads() == 4


def test_threadpoolctl_caps_them_all_and_leaves_nothing_behind():
    kw.set_config(threads=2)
    (ours,) = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "kernelwise"]
    assert ours["num_threads"] == 2
    with threadpoolctl.threadpool_limits(1), kw.config(threads=4):
        assert threads() == 1
    kw.set_config(threads=4)
    assert threads() == 4


def test_a_package_without_metadata_tells_threadpoolctl_its_version():
    script = """
        import importlib.metadata, threadpoolctl
        importlib.metadata.Distribution.discover = lambda **_: iter(())
        pools = threadpoolctl.threadpool_info()
        print(*(pool["version"] for pool in pools if pool["user_api"] == "kernelwise"))
    """
    assert run_python(script) == kw.__version__


def test_config_belongs_to_one_thread_or_task():
    seen = []

    async def task(count):
        with kw.config(threads=count):
            await asyncio.sleep(0)
            seen.append(threads())

    async def both():
        await asyncio.gather(task(2), task(3))

    with kw.config(threads=1):
        thread = threading.Thread(target=lambda: seen.append(threads()))
        thread.start()
        thread.join()
    asyncio.run(both())
    assert seen == [4, 2, 3]


@pytest.mark.parametrize(
    "options",
    [
        {"thread": 2},
        {"threads": 0},
        {"threads": 1.5},
        {"threads": True},
        {"kernel": 3},
        {"registry": []},
        {"strategy": "fast"},
        {"budget": -1},
        {"budget": float("nan")},
        {"frozen": "no"},
        {"data_hints": [1]},
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(options):
    before = settings.current()
    for setter in (kw.set_config, kw.config):
        with pytest.raises(kw.Error, match=next(iter(options))):
            setter(**options)
    assert settings.current() is before


@pytest.mark.parametrize("name", ["KERNELWISE_NUM_THREADS", "KERNELWISE_FROZEN", "KERNELWISE_CPU"])
def test_a_bad_environment_variable_is_named(name):
    done = run_python("kw.add(np.ones(3), 1)", check=False, **{name: "plenty"})
    assert done.returncode == 1 and name in done.stderr.splitlines()[-1]
