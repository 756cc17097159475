/* Every driver library but NVML. */
#include "version.h"

#ifdef CUDA
enum { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE };

EXPORT int cuDriverGetVersion(int *version)
{
    if (!version)
        return CUDA_ERROR_INVALID_VALUE;
    *version = cuda_version();
    return CUDA_SUCCESS;
}

#ifdef __LP64__
#include "cuda_devices.h"
#else
EXPORT int cuInit(unsigned flags)
{
    return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}
#endif
#endif

#ifdef ABI_NOTE
/* The oldest kernel that the library runs on, which is all that tells two libnvidia-tls apart. */
__attribute__((section(".note.ABI-tag"), aligned(4), used)) static const struct {
    unsigned name_size, description_size, type;
    char name[4];
    unsigned system, kernel[3];
} abi_note = {4, 16, 1, "GNU", 0, {ABI_NOTE}};
#endif
