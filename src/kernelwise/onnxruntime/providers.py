"""Decides whether kernelwise serves the execution providers that a session asks for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernelwise.core.errors import warn
from kernelwise.onnxruntime import real_package
from kernelwise.onnxruntime.process import CPU

Providers = dict[str, dict[Any, Any]]
# Every plain build lists it, and it runs none of ONNX's own ops.
_AZURE = "AzureExecutionProvider"


def normalised(providers: Any, options: Any) -> Providers:
    """Each provider's options, in order of preference."""
    if providers is None:
        return {}
    providers = [providers] if isinstance(providers, str) else providers
    if not isinstance(providers, Sequence) or not isinstance(options, Sequence | None):
        raise ValueError("'providers' and 'provider_options' must be sequences")
    if options is not None and len(options) != len(providers):
        raise ValueError("'providers' and 'provider_options' must have the same length")
    found: Providers = {}
    for entry in providers if options is None else zip(providers, options, strict=True):
        match entry:
            case str(name):
                found.setdefault(name, {})
            case (str(name), dict(own)):
                found.setdefault(name, own)
            case _:
                raise ValueError(f"a provider is a string, with a dict or not, and not {entry!r}")
    return found


def available_in_real(providers: Providers) -> Providers:
    """Those that ONNX Runtime has, so that it need not warn of the others."""
    if not real_package.may_have_accelerators():
        return {name: own for name, own in providers.items() if name in (CPU, _AZURE)}
    names = real_package.load().get_available_providers()
    return {name: own for name, own in providers.items() if name in names}


def refusal(providers: Providers) -> str | None:
    """Why kernelwise should not serve these. A provider that nobody has yields to the CPU's."""
    names = [*providers]
    if CPU in providers:
        preferred = {name: providers[name] for name in names[: names.index(CPU)] if name != _AZURE}
        names = [*available_in_real(preferred)] if preferred else []
    return f"the provider {names[0]} is not supported" if names else None


def warn_of_missing(providers: Providers) -> None:
    if missing := [name for name in providers if name not in (CPU, _AZURE)]:
        warn(f"Specified provider {missing[0]!r} is not in available provider names; using {CPU}")
