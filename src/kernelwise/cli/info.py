"""`kernelwise info` describes the machine and the registered kernels."""

from importlib.metadata import version

from kernelwise import __version__
from kernelwise.cli.output import JsonFlag, print_json, print_table, size_text
from kernelwise.codegen.targets import host_target
from kernelwise.core import settings
from kernelwise.core.arrays.devices import HOST
from kernelwise.core.errors import DeviceError
from kernelwise.core.system import hardware
from kernelwise.core.system.files import cache_folder


def gpus() -> tuple[list[dict[str, str]], str | None]:
    """The GPUs, and the reason if CUDA cannot be used. Listing them creates no CUDA context."""
    try:
        from kernelwise.backends.cuda.device import every_gpu

        return [{"model": gpu.model, "fingerprint": gpu.fingerprint} for gpu in every_gpu()], None
    except DeviceError as error:
        return [], str(error)


def info(as_json: JsonFlag = False) -> None:
    """Show the machine, what code is generated for, and the registered kernels."""
    machine, current, target = hardware.host(), settings.current(), host_target()
    found, why_none = gpus()
    versions = {"kernelwise": __version__} | {name: version(name) for name in ("numpy", "llvmlite")}
    caches = {name: getattr(machine, name) for name in ("l1_bytes", "l2_bytes", "l3_bytes")}
    facts = {
        "versions": versions,
        "cpu": machine.model,
        "architecture": machine.architecture,
        "features": machine.instruction_features,
        **caches,
        "target": target.name if target else None,
        "threads": current.threads,
        "frozen": current.frozen,
        "fingerprint": HOST.fingerprint,
        "gpus": found,
        "cache_folder": str(cache_folder()),
    }
    keys = [kernel.key for kernel in current.registry]
    if as_json:
        print_json(facts | {"kernels": [key.identifier for key in keys]})
        return
    listed = "; ".join(f"{gpu['model']}, fingerprint {gpu['fingerprint']}" for gpu in found)
    shown = facts | {
        "versions": ", ".join(map(" ".join, versions.items())),
        "features": " ".join(machine.instruction_features),
        "gpus": f"none; {why_none}" if why_none else listed or "none",
        **{name: size_text(size) for name, size in caches.items()},
    }
    rows = [(name.removesuffix("_bytes").replace("_", " "), value) for name, value in shown.items()]
    print_table(["", ""], rows)

    variants: dict[str, dict[str, None]] = {}
    for key in keys:
        variants.setdefault(key.op, {})[key.variant] = None
    ops: dict[str, list[str]] = {}
    for op, names in variants.items():
        ops.setdefault(", ".join(names), []).append(op)
    print(f"\n{len(keys)} kernels; --json lists each one.\n")
    rows = [(names, ", ".join(sorted(each))) for names, each in ops.items()]
    print_table(["kernels", "ops"], rows)
