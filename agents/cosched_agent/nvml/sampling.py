"""What the GPUs are doing now. A reading that NVML cannot give is None, never zero."""

from collections.abc import Iterable
from dataclasses import dataclass

import pynvml

from cosched.usage import GpuUsage
from cosched_agent.nvml import library
from cosched_agent.nvml.library import ERRORS, Handle, optional


@dataclass(frozen=True)
class GpuSample:
    usage: GpuUsage
    # By pid, as the host's pid namespace numbers them. None where the list is unknown.
    process_memory_mib: dict[int, int | None] | None = None


def sample_gpus(uuids: Iterable[str]) -> dict[str, GpuSample]:
    """A sample for each UUID. It can hang in the driver, so keep it off the main loop."""
    wanted = list(uuids)
    if not wanted:
        return {}
    try:
        library.start()
        count = pynvml.nvmlDeviceGetCount()
    except ERRORS as error:
        return dict.fromkeys(wanted, _faulty(f"NVML reports '{error}'"))

    samples: dict[str, GpuSample] = {}
    errors: list[Exception] = []
    # Looking up by UUID can fail for every device once any one is lost. Walking indices does not.
    for index in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            if uuid in wanted:
                samples[uuid] = _sample_whole(handle)
            elif library.mig_enabled(handle):
                instances, instance_errors = library.mig_instances(handle)
                errors += instance_errors
                samples |= {name: _sample(part) for name, part in instances if name in wanted}
        except ERRORS as error:
            errors.append(error)

    # A device that does not answer cannot give its UUID, so the errors are only likely causes.
    causes = ", ".join(sorted({f"'{error}'" for error in errors}))
    missing = f"it does not answer; NVML reports {causes}" if errors else "NVML no longer lists it"
    return {uuid: samples.get(uuid) or _faulty(missing) for uuid in wanted}


def _sample_whole(handle: Handle) -> GpuSample:
    try:
        if optional(library.mig_enabled, handle):
            return _faulty("it is now in MIG mode; restart the agent to offer its instances")
    except ERRORS as error:
        return _faulty(f"NVML reports '{error}'")
    return _sample(handle)


def _sample(handle: Handle) -> GpuSample:
    try:
        rates = optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
        memory = library.memory(handle)
        power_mw = optional(pynvml.nvmlDeviceGetPowerUsage, handle)
        processes = optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    except ERRORS as error:
        return _faulty(f"NVML reports '{error}'")
    usage = GpuUsage(
        utilisation_percent=None if rates is None else float(rates.gpu),
        memory_mib=None if memory is None else _mib(memory.used),
        power_w=None if power_mw is None else power_mw / 1000,
    )
    if processes is None:
        return GpuSample(usage)
    return GpuSample(usage, {process.pid: _mib(process.usedGpuMemory) for process in processes})


def _mib(size_bytes: int | None) -> int | None:
    return None if size_bytes is None else size_bytes >> 20


def _faulty(reason: str) -> GpuSample:
    return GpuSample(GpuUsage(fault=reason))
