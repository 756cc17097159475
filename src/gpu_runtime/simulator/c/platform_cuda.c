/* libcuda on WSL2 and Jetson, with the calls that stand in for NVML in JetPack 5. See cuda.h. */
#include "platform.h"

#define CUDA
#include "stub.c"

enum { COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR = 76 };

static bool read_gpu(struct gpu *gpu, int device)
{
    return device >= 0 && device < device_count && READ_RECORD(gpu, gpus, device) == SUCCESS;
}

EXPORT int cuDeviceGetName(char *name, int size, int device)
{
    struct gpu gpu;
    if (!read_gpu(&gpu, device) || size < (int)sizeof gpu.name)
        return CUDA_ERROR_INVALID_VALUE;
    append(name, gpu.name);
    return CUDA_SUCCESS;
}

EXPORT int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    struct gpu gpu;
    if (!read_gpu(&gpu, device) || attribute < COMPUTE_CAPABILITY_MAJOR || attribute > COMPUTE_CAPABILITY_MINOR)
        return CUDA_ERROR_INVALID_VALUE;
    *value = attribute == COMPUTE_CAPABILITY_MAJOR ? gpu.compute_major : gpu.compute_minor;
    return CUDA_SUCCESS;
}
