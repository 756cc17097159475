/* A GPU's compute mode and the length of its time slices. The rules and the errors are nvml.h's. */
#pragma once

#include "nvml_partition.h"

enum { EXCLUSIVE_THREAD = 1, COMPUTE_MODES = 4, TIME_SLICES = 4 };

/* Stores one field of a GPU's record, under the lock that node.py takes. Only who may write the node's state is
 * privileged. A privileged container with the host's pids reaches that through the first process. */
static status store_mode(handle device, size_t field, unsigned value)
{
    char path[sizeof host_state_path + 16];
    RESOLVE(target, device, 1 << GPU, device);
    char *start = path;
    long state = open_file(host_state_path, O_WRONLY);
    if (state < 0) {
        append(start = append(path, "/proc/1/root"), host_state_path);
        state = open_file(path, O_WRONLY);
    }
    REQUIRE(state >= 0, NO_PERMISSION);
    above_state(start, 1);
    long lock = open_file(path, O_RDONLY);
    lock_file(lock, LOCK_EX);
    lock_file(state, LOCK_EX);
    size_t offset = offsetof(struct state_file, gpus) + target.position * sizeof target.gpu + field;
    system_call(SYS_PWRITE, state, (long)&value, sizeof value, (long)offset);
    close_file(state);
    close_file(lock);
    return SUCCESS;
}

EXPORT status nvmlDeviceSetComputeMode(handle device, unsigned mode)
{
    REQUIRE(mode < COMPUTE_MODES, INVALID_ARGUMENT);
    REQUIRE(mode != EXCLUSIVE_THREAD, NOT_SUPPORTED); /* "Support Removed" */
    return store_mode(device, offsetof(struct gpu, compute_mode), mode);
}

/* nvml.h has no call for this. The real nvidia-smi uses a private one too. */
EXPORT status nvmlSimulatedSetTimeSlice(handle device, unsigned length)
{
    REQUIRE(length < TIME_SLICES, INVALID_ARGUMENT);
    return store_mode(device, offsetof(struct gpu, time_slice), length);
}
