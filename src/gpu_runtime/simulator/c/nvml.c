/* libnvidia-ml.so.1: the library's life cycle. It is one translation unit, so that it compiles fast. */
#include "handles.h"

#include "nvml_devices.h"
#include "nvml_events.h"
#include "nvml_fields.h"
#include "nvml_licence.h"
#include "nvml_mig.h"
#include "nvml_modes.h"
#include "nvml_partition.h"
#include "nvml_usage.h"

static void count_init(void)
{
    long fd = open_file(init_count_path, O_WRONLY | O_APPEND);
    if (fd >= 0) {
        write_text(fd, ".");
        close_file(fd);
    }
}

static status check_control_node(void)
{
    switch (node_error("/dev/nvidiactl")) {
    case ENXIO: return SUCCESS;
    case EACCES: return NO_PERMISSION;
    case EPERM: /* The device cgroup refused, which the real library has no better name for. */
        return UNKNOWN;
    default: return DRIVER_NOT_LOADED;
    }
}

EXPORT status nvmlInit_v2(void)
{
    struct header header;
    struct visible visible;
    TRY(find_state());
    if (in_container)
        TRY(check_control_node());
    else
        count_init();
    TRY(read_header(&header));
    TRY(read_with_fault(&header, sizeof header, 0, &header.init_fault));
    TRY(list_visible(&header, &visible));
    sleep_ms((unsigned long)header.delay_ms_per_gpu * visible.count);
    __atomic_add_fetch(&init_count, 1, __ATOMIC_SEQ_CST);
    return SUCCESS;
}
ALIAS(nvmlInit, nvmlInit_v2);

EXPORT status nvmlInitWithFlags(unsigned flags)
{
    (void)flags;
    return nvmlInit_v2();
}

EXPORT status nvmlShutdown(void)
{
    REQUIRE(init_count > 0, UNINITIALIZED);
    __atomic_sub_fetch(&init_count, 1, __ATOMIC_SEQ_CST);
    return SUCCESS;
}

EXPORT const char *nvmlErrorString(status error)
{
    switch (error) {
    case SUCCESS: return "Success";
    case UNINITIALIZED: return "Uninitialized";
    case INVALID_ARGUMENT: return "Invalid Argument";
    case NOT_SUPPORTED: return "Not Supported";
    case NO_PERMISSION: return "Insufficient Permissions";
    case NOT_FOUND: return "Not Found";
    case INSUFFICIENT_SIZE: return "Insufficient Size";
    case DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case TIMEOUT: return "Timeout";
    case GPU_IS_LOST: return "GPU is lost";
    case VERSION_MISMATCH: return "Driver/library version mismatch";
    case RESET_REQUIRED: return "GPU requires reset";
    case IN_USE: return "In use by another client";
    case INSUFFICIENT_RESOURCES: return "Insufficient Resources";
    case OUT_OF_MEMORY: return "Insufficient Memory";
    case STRUCT_VERSION_MISMATCH: return "Argument version mismatch";
    default: return "Unknown Error";
    }
}

EXPORT status nvmlSystemGetDriverVersion(char *out, unsigned size)
{
    struct header header;
    TRY(begin(&header));
    return give_text(header.module_version, out, size);
}

EXPORT status nvmlSystemGetNVMLVersion(char *out, unsigned size)
{
    char version[48];
    append(append(append_number(version, cuda_version() / 1000, 10, 1), "."), driver_version);
    return give_text(version, out, size);
}

EXPORT status nvmlSystemGetCudaDriverVersion(int *out)
{
    REQUIRE(out, INVALID_ARGUMENT);
    *out = cuda_version();
    return SUCCESS;
}
ALIAS(nvmlSystemGetCudaDriverVersion_v2, nvmlSystemGetCudaDriverVersion);
