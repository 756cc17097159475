/* Enough of CUDA to find the devices, make a context and use some memory, if the kernel lets us open the nodes.
 * The names, the prototypes and the numbers are those of cuda.h. */
#pragma once

#include "state.h"

#define CUDA_ERRORS(X)         \
    X(OUT_OF_MEMORY, 2)        \
    X(NOT_INITIALIZED, 3)      \
    X(NO_DEVICE, 100)          \
    X(INVALID_DEVICE, 101)     \
    X(INVALID_CONTEXT, 201)    \
    X(NOT_SUPPORTED, 801)      \
    X(UNKNOWN, 999)
#define AS_CONSTANT(name, number) CUDA_ERROR_##name = number,
#define AS_CASE(name, number)        \
    case number:                     \
        *text = "CUDA_ERROR_" #name; \
        return CUDA_SUCCESS;

enum { CUDA_ERRORS(AS_CONSTANT) };

static char device_uuids[MAX_GPUS][48];
static int device_count;
static char memory[1 << 20];
static size_t allocated;
static void *current_context;

EXPORT int cuGetErrorName(int error, const char **text)
{
    switch (error) {
        CUDA_ERRORS(AS_CASE)
        AS_CASE(INVALID_VALUE, 1)
    }
    *text = NULL;
    return CUDA_ERROR_INVALID_VALUE;
}

static bool can_compute(const struct gpu *gpu)
{
    bool has_instance = false;
    for (unsigned i = 0; i < gpu->mig_count; i++)
        has_instance |= mig_device_is_visible(&gpu->mig[i]);
    return gpu->fault == NO_FAULT && gpu_is_visible(gpu) && (has_instance || !gpu->mig_enabled);
}

EXPORT int cuInit(unsigned flags)
{
    struct header header;
    struct gpu gpu;
    if (flags)
        return CUDA_ERROR_INVALID_VALUE;
    if (find_state() != SUCCESS || read_header(&header) != SUCCESS)
        return CUDA_ERROR_NO_DEVICE;
    device_count = 0;
    for (unsigned i = 0; i < header.gpu_count; i++)
        if (READ_RECORD(&gpu, gpus, i) == SUCCESS && can_compute(&gpu))
            append(device_uuids[device_count++], gpu.uuid);
    return device_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

EXPORT int cuDeviceGetCount(int *count)
{
    *count = device_count;
    return device_count ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

EXPORT int cuDeviceGet(int *device, int ordinal)
{
    *device = ordinal;
    return ordinal >= 0 && ordinal < device_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

/* Gives the 16 bytes of the GPU's UUID. Only cuDeviceGetUuid_v2 would give a MIG device's own. */
EXPORT int cuDeviceGetUuid(unsigned char *bytes, int device)
{
    if (device < 0 || device >= device_count)
        return CUDA_ERROR_INVALID_DEVICE;
    unsigned digits = 0;
    const char *uuid = device_uuids[device]; /* Orin's has no prefix. */
    for (const char *c = starts_with(uuid, "GPU-") ? uuid + length("GPU-") : uuid; *c && digits < 32; c++)
        if (*c != '-') {
            unsigned value = *c <= '9' ? *c - '0' : *c - 'a' + 10;
            bytes[digits / 2] = digits % 2 ? bytes[digits / 2] | value : value << 4;
            digits++;
        }
    return CUDA_SUCCESS;
}

EXPORT int cuDevicePrimaryCtxRetain(void **context, int device)
{
    if (in_container && (node_error("/dev/nvidiactl") != ENXIO || node_error("/dev/nvidia-uvm") != ENXIO))
        return CUDA_ERROR_UNKNOWN;
    *context = memory;
    return device >= 0 && device < device_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

/* Nothing here can compile or run a kernel, and it must never seem to: selftest believes what libcuda says. */
EXPORT int cuModuleLoadDataEx(void **module, const void *image, unsigned count, int *options, void **values)
{
    (void)module, (void)image, (void)count, (void)options, (void)values;
    return CUDA_ERROR_NOT_SUPPORTED;
}

EXPORT int cuCtxSetCurrent(void *context)
{
    current_context = context;
    return CUDA_SUCCESS;
}

EXPORT int cuMemAlloc_v2(void **address, size_t size)
{
    if (!current_context)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (allocated || size > sizeof memory)
        return CUDA_ERROR_OUT_OF_MEMORY;
    allocated = size;
    *address = memory;
    return CUDA_SUCCESS;
}

EXPORT int cuMemFree_v2(void *address)
{
    if (address != memory || !allocated)
        return CUDA_ERROR_INVALID_VALUE;
    allocated = 0;
    return CUDA_SUCCESS;
}

EXPORT int cuMemcpyHtoD_v2(void *address, const void *source, size_t size)
{
    if (address != memory || size > allocated)
        return CUDA_ERROR_INVALID_VALUE;
    memcpy(memory, source, size);
    return CUDA_SUCCESS;
}

EXPORT int cuMemcpyDtoH_v2(void *target, void *address, size_t size)
{
    if (address != memory || size > allocated)
        return CUDA_ERROR_INVALID_VALUE;
    memcpy(target, memory, size);
    return CUDA_SUCCESS;
}
