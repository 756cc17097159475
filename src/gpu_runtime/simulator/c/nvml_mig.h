/* MIG devices, instances and profiles. */
#pragma once

#include "clients.h"
#include "nvml_devices.h"

enum { MEMORY_SLICES = 8, STRUCT_VERSION_2 = 2 << 24 };
enum { ONE_SLICE_WITH_MEDIA = 7, GPU_INSTANCE_PROFILE_COUNT = 0x12 }; /* NVML_GPU_INSTANCE_PROFILE_* */

EXPORT status nvmlDeviceGetMigMode(handle device, unsigned *current, unsigned *pending)
{
    RESOLVE(target, device, 1 << GPU, current && pending);
    REQUIRE(target.gpu.mig_capable, NOT_SUPPORTED);
    *current = target.gpu.mig_enabled;
    *pending = target.gpu.mig_pending;
    return SUCCESS;
}

EXPORT status nvmlDeviceGetMigDeviceHandleByIndex(handle device, unsigned index, handle *out)
{
    RESOLVE(target, device, 1 << GPU, out);
    REQUIRE(target.gpu.mig_capable, NOT_SUPPORTED);
    REQUIRE(index < MAX_MIG_DEVICES, INVALID_ARGUMENT);
    for (const struct mig_device *mig = target.gpu.mig; mig < target.gpu.mig + target.gpu.mig_count; mig++)
        if (mig_device_is_visible(mig) && index-- == 0)
            return give_handle(instance_handle(MIG_DEVICE, target.position, mig), out);
    return NOT_FOUND;
}

EXPORT status nvmlDeviceIsMigDeviceHandle(handle device, unsigned *out)
{
    RESOLVE(target, device, ANY_DEVICE, out);
    *out = target.kind == MIG_DEVICE;
    return SUCCESS;
}

EXPORT status nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle device, handle *out)
{
    RESOLVE(target, device, 1 << MIG_DEVICE, out);
    *out = gpu_handle(target.position);
    return SUCCESS;
}

#define MIG_PROPERTY(function, type, value)                \
    EXPORT status function(handle device, type *out)       \
    {                                                      \
        RESOLVE(target, device, ANY_DEVICE, out);          \
        REQUIRE(target.kind == MIG_DEVICE, NOT_SUPPORTED); \
        *out = (value);                                    \
        return SUCCESS;                                    \
    }

/* The compute instances of a GPU instance divide its multiprocessors, and share all else. */
static struct engines engines_of(const struct mig_profile *profile, unsigned slices)
{
    struct engines engines = profile->engines;
    engines.multiprocessors = engines.multiprocessors * slices / profile->compute_slices;
    return engines;
}

static struct attributes attributes_of(const struct mig_profile *profile, unsigned slices)
{
    return (struct attributes){engines_of(profile, slices), profile->compute_slices, slices, profile->memory_mib};
}

MIG_PROPERTY(nvmlDeviceGetGpuInstanceId, unsigned, target.mig.gpu_instance)
MIG_PROPERTY(nvmlDeviceGetComputeInstanceId, unsigned, target.mig.compute_instance)
MIG_PROPERTY(nvmlDeviceGetAttributes_v2, struct attributes, attributes_of(&target.profile, target.mig.compute_slices))

/* GPU instances */

enum profile_key { BY_CONSTANT, BY_ID };

/* What nvml.h calls a "privileged user". In a container, that is one with the capability `monitor`. */
static bool may_inspect(void)
{
    return may_open("/dev/nvidia-caps/nvidia-cap", MIG_MONITOR_MINOR);
}

/* As cap_minor in mig.py. */
static unsigned instance_cap_minor(const struct gpu *gpu, unsigned id)
{
    return 3 + (gpu->minor * 15 + id) * (1 + COMPUTE_IDS);
}

static status profile_of_gpu(const struct gpu *gpu, enum profile_key key, unsigned value,
                             struct mig_profile *out, unsigned *index)
{
    struct header header;
    TRY(read_header(&header));
    for (*index = 0; *index < header.mig_profile_count; ++*index) {
        TRY(READ_RECORD(out, mig_profiles, *index));
        bool is_listed = !out->is_unlisted;
        for (unsigned i = 0; i < gpu->instance_count; i++)
            is_listed |= gpu->instances[i].profile == *index;
        if (is_listed && (key == BY_ID ? out->id : out->constant) == value)
            return SUCCESS;
    }
    return NOT_SUPPORTED;
}

static status find_profile(handle device, enum profile_key key, unsigned value, struct mig_profile *out)
{
    unsigned index;
    RESOLVE(target, device, 1 << GPU, out);
    REQUIRE(target.gpu.mig_capable, NOT_SUPPORTED);
    REQUIRE(target.gpu.mig_enabled || !target.gpu.lacks_profiles_while_off, NOT_SUPPORTED);
    /* nvml.h: callers may count upwards "until the API returns NVML_ERROR_INVALID_ARGUMENT". */
    REQUIRE(key == BY_ID || value < GPU_INSTANCE_PROFILE_COUNT, INVALID_ARGUMENT);
    return profile_of_gpu(&target.gpu, key, value, out, &index);
}

static unsigned placement_count(const struct mig_profile *profile)
{
    unsigned count = 0;
    for (unsigned start = 0; start < MEMORY_SLICES; start++)
        count += profile->start_mask >> start & 1;
    return count;
}

/* `nvidia-smi mig -lgip` shows that a GPU has room for one +me instance, wherever it is placed. */
static unsigned most_instances(const struct mig_profile *profile)
{
    return profile->constant == ONE_SLICE_WITH_MEDIA ? 1 : placement_count(profile);
}

EXPORT status nvmlDeviceGetGpuInstanceProfileInfo(handle device, unsigned constant,
                                                  struct gpu_instance_profile *out)
{
    struct mig_profile profile;
    REQUIRE(out, INVALID_ARGUMENT);
    TRY(find_profile(device, BY_CONSTANT, constant, &profile));
    *out = (struct gpu_instance_profile){
        profile.id,         0, profile.compute_slices, most_instances(&profile), profile.engines,
        profile.memory_mib,
    };
    return SUCCESS;
}

static status describe_profile(handle device, enum profile_key key, unsigned value,
                               struct gpu_instance_profile_v2 *out)
{
    struct mig_profile profile;
    REQUIRE(out, INVALID_ARGUMENT);
    REQUIRE(out->version == (STRUCT_VERSION_2 | sizeof *out), STRUCT_VERSION_MISMATCH);
    TRY(find_profile(device, key, value, &profile));
    *out = (struct gpu_instance_profile_v2){
        out->version,         profile.id,         0,      profile.compute_slices, most_instances(&profile),
        profile.engines,      profile.memory_mib, "MIG ",
    };
    append(out->name + length(out->name), profile.name);
    return SUCCESS;
}

EXPORT status nvmlDeviceGetGpuInstanceProfileInfoV(handle device, unsigned constant,
                                                   struct gpu_instance_profile_v2 *out)
{
    return describe_profile(device, BY_CONSTANT, constant, out);
}

EXPORT status nvmlDeviceGetGpuInstanceProfileInfoByIdV(handle device, unsigned id,
                                                       struct gpu_instance_profile_v2 *out)
{
    return describe_profile(device, BY_ID, id, out);
}

/* With no array, only counts. */
EXPORT status nvmlDeviceGetGpuInstancePossiblePlacements_v2(handle device, unsigned id, struct placement *out,
                                                            unsigned *count)
{
    struct mig_profile profile;
    REQUIRE(count, INVALID_ARGUMENT);
    TRY(find_profile(device, BY_ID, id, &profile));
    REQUIRE(may_inspect(), NO_PERMISSION);
    *count = placement_count(&profile);
    for (unsigned start = 0; out && start < MEMORY_SLICES; start++)
        if (profile.start_mask >> start & 1)
            *out++ = (struct placement){start, profile.memory_slices};
    return SUCCESS;
}

EXPORT status nvmlDeviceGetGpuInstances(handle device, unsigned profile_id, handle *out, unsigned *count)
{
    RESOLVE(target, device, 1 << GPU, out && count);
    REQUIRE(target.gpu.mig_enabled, NOT_SUPPORTED);
    REQUIRE(may_inspect(), NO_PERMISSION);
    *count = 0;
    for (unsigned i = 0; i < target.gpu.instance_count; i++) {
        TRY(READ_RECORD(&target.profile, mig_profiles, target.gpu.instances[i].profile));
        if (target.profile.id == profile_id)
            out[(*count)++] = gpu_instance_handle(target.position, target.gpu.instances[i].id);
    }
    return SUCCESS;
}

EXPORT status nvmlDeviceGetGpuInstanceById(handle device, unsigned id, handle *out)
{
    RESOLVE(target, device, 1 << GPU, out);
    REQUIRE(target.gpu.mig_enabled, NOT_SUPPORTED);
    for (unsigned i = 0; i < target.gpu.instance_count; i++) {
        if (target.gpu.instances[i].id == id) {
            REQUIRE(may_open("/dev/nvidia-caps/nvidia-cap", instance_cap_minor(&target.gpu, id)), NO_PERMISSION);
            *out = gpu_instance_handle(target.position, id);
            return SUCCESS;
        }
    }
    return NOT_FOUND;
}

EXPORT status nvmlGpuInstanceGetInfo(handle instance, struct gpu_instance_info *out)
{
    RESOLVE(target, instance, 1 << GPU_INSTANCE, out);
    *out = (struct gpu_instance_info){
        gpu_handle(target.position),
        target.instance.id,
        target.profile.id,
        {target.instance.start, target.profile.memory_slices},
    };
    return SUCCESS;
}

/* Compute instances */

/* Indexed by NVML_COMPUTE_INSTANCE_PROFILE_*, which is also the profile's id. */
static const unsigned compute_profile_slices[] = {1, 2, 3, 4, 7};
enum { COMPUTE_INSTANCE_PROFILE_COUNT = 9 };
enum { COMPUTE_PROFILES = sizeof compute_profile_slices / sizeof *compute_profile_slices };

static unsigned compute_profile_id(const struct mig_device *device)
{
    unsigned id = 0;
    while (compute_profile_slices[id] != device->compute_slices)
        id++;
    return id;
}

EXPORT status nvmlGpuInstanceGetComputeInstanceProfileInfo(handle instance, unsigned id,
                                                           unsigned engine_profile,
                                                           struct compute_instance_profile *out)
{
    RESOLVE(target, instance, 1 << GPU_INSTANCE, out);
    REQUIRE(engine_profile == 0 && id < COMPUTE_INSTANCE_PROFILE_COUNT, INVALID_ARGUMENT);
    unsigned available = target.profile.compute_slices;
    REQUIRE(id < COMPUTE_PROFILES && compute_profile_slices[id] <= available, NOT_SUPPORTED);
    unsigned slices = compute_profile_slices[id];
    *out = (struct compute_instance_profile){id, slices, available / slices, engines_of(&target.profile, slices)};
    return SUCCESS;
}

EXPORT status nvmlGpuInstanceGetComputeInstanceProfileInfoV(handle instance, unsigned id,
                                                            unsigned engine_profile,
                                                            struct compute_instance_profile_v2 *out)
{
    RESOLVE(target, instance, 1 << GPU_INSTANCE, out);
    REQUIRE(out->version == (STRUCT_VERSION_2 | sizeof *out), STRUCT_VERSION_MISMATCH);
    TRY(nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, id, engine_profile, &out->profile));
    append_profile(append(out->name, "MIG "), &target.profile, out->profile.slices);
    return SUCCESS;
}

EXPORT status nvmlGpuInstanceGetComputeInstances(handle instance, unsigned profile_id, handle *out,
                                                 unsigned *count)
{
    RESOLVE(target, instance, 1 << GPU_INSTANCE, out && count);
    *count = 0;
    for (const struct mig_device *mig = target.gpu.mig; mig < target.gpu.mig + target.gpu.mig_count; mig++)
        if (mig->gpu_instance == target.instance.id && compute_profile_id(mig) == profile_id)
            out[(*count)++] = instance_handle(COMPUTE_INSTANCE, target.position, mig);
    return SUCCESS;
}

EXPORT status nvmlGpuInstanceGetComputeInstanceById(handle instance, unsigned id, handle *out)
{
    RESOLVE(target, instance, 1 << GPU_INSTANCE, out);
    for (const struct mig_device *mig = target.gpu.mig; mig < target.gpu.mig + target.gpu.mig_count; mig++) {
        if (mig->gpu_instance == target.instance.id && mig->compute_instance == id) {
            *out = instance_handle(COMPUTE_INSTANCE, target.position, mig);
            return SUCCESS;
        }
    }
    return NOT_FOUND;
}

/* Its `device` is the parent, as nvml.h says. */
EXPORT status nvmlComputeInstanceGetInfo_v2(handle instance, struct compute_instance_info *out)
{
    RESOLVE(target, instance, 1 << COMPUTE_INSTANCE, out);
    *out = (struct compute_instance_info){
        gpu_handle(target.position),
        gpu_instance_handle(target.position, target.instance.id),
        target.mig.compute_instance,
        compute_profile_id(&target.mig),
        {target.mig.compute_start, target.mig.compute_slices},
    };
    return SUCCESS;
}
