/* How much of a device is in use. It follows from the processes that keep the device busy. */
#pragma once

#include "nvml_devices.h"

/* nvml.h: the driver "always sets aside a small amount of memory", which only version 1 counts as used. */
enum { RESERVED_MIB = 256 };

static struct workload workload_of(unsigned pid)
{
    struct workload found;
    for (unsigned i = 0; pid && i < MAX_WORKLOADS && READ_RECORD(&found, workloads, i) == SUCCESS && found.pid; i++)
        if (found.pid == pid)
            return found;
    return (struct workload){0};
}

static unsigned long long memory_of(unsigned pid)
{
    return (unsigned long long)workload_of(pid).memory_mib * MIB;
}

EXPORT status nvmlDeviceGetMemoryInfo_v2(handle device, struct memory_v2 *out)
{
    RESOLVE(target, device, ANY_DEVICE, out);
    REQUIRE(!target.gpu.lacks_memory, NOT_SUPPORTED);
    bool is_whole = target.kind == GPU;
    /* nvml.h: a whole GPU in MIG mode answers "only if the caller has appropriate privileges". */
    if (is_whole && target.gpu.mig_enabled && in_container)
        REQUIRE(may_open("/dev/nvidia-caps/nvidia-cap", MIG_MONITOR_MINOR), NO_PERMISSION);
    out->total = (unsigned long long)(is_whole ? target.gpu.memory_mib : target.profile.memory_mib) * MIB;
    out->reserved = is_whole ? RESERVED_MIB * MIB : 0;
    out->used = memory_of(is_whole ? target.gpu.pid : target.mig.pid);
    for (unsigned i = 0; is_whole && i < target.gpu.mig_count; i++)
        out->used += memory_of(target.gpu.mig[i].pid);
    if (out->used > out->total - out->reserved)
        out->used = out->total - out->reserved;
    out->free = out->total - out->reserved - out->used;
    return SUCCESS;
}

EXPORT status nvmlDeviceGetMemoryInfo(handle device, struct memory *out)
{
    struct memory_v2 memory;
    TRY(nvmlDeviceGetMemoryInfo_v2(device, &memory));
    REQUIRE(out, INVALID_ARGUMENT);
    *out = (struct memory){.total = memory.total, .free = memory.free, .used = memory.reserved + memory.used};
    return SUCCESS;
}

/* nvml.h: "On MIG-enabled GPUs, querying device utilization rates is not currently supported." */
EXPORT status nvmlDeviceGetUtilizationRates(handle device, struct utilization *out)
{
    RESOLVE(target, device, 1 << GPU, out);
    REQUIRE(!target.gpu.mig_enabled, NOT_SUPPORTED);
    *out = (struct utilization){.gpu = workload_of(target.gpu.pid).utilization};
    return SUCCESS;
}
