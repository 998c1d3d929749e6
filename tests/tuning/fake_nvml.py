"""As much of pynvml as kernelwise calls."""

from types import SimpleNamespace


class NVMLError(Exception):
    pass


def nvml_over(millijoules):
    """Its GPUs are the mapping's UUIDs, in order. None is a GPU that may not be opened."""

    def handle(index):
        if (uuid := list(millijoules)[index]) is None:
            raise NVMLError("Insufficient Permissions")
        return uuid

    return SimpleNamespace(
        NVMLError=NVMLError,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: len(millijoules),
        nvmlDeviceGetHandleByIndex=handle,
        nvmlDeviceGetUUID=lambda handle: handle,
        nvmlDeviceGetTotalEnergyConsumption=lambda handle: millijoules[handle],
    )
