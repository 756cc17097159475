/* MIG devices, instances and profiles. Each GPU instance holds one compute instance, which fills it. */
#pragma once

#include "handles.h"

enum { COMPUTE_SLICES = 7, MEMORY_SLICES = 8, STRUCT_VERSION_2 = 2 << 24 };
enum { ONE_SLICE_WITH_MEDIA = 7, GPU_INSTANCE_PROFILE_COUNT = 0x12 }; /* NVML_GPU_INSTANCE_PROFILE_* */

EXPORT status nvmlDeviceGetMigMode(handle device, unsigned *current, unsigned *pending)
{
    RESOLVE(target, device, 1 << GPU, current && pending);
    REQUIRE(target.gpu.mig_capable, NOT_SUPPORTED);
    *current = *pending = target.gpu.mig_enabled;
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

static struct engines engines_of(const struct mig_profile *profile)
{
    unsigned share = profile->compute_slices;
    return (struct engines){profile->multiprocessors, share, share, 0, share, share == COMPUTE_SLICES};
}

static struct attributes attributes_of(const struct mig_profile *profile)
{
    unsigned slices = profile->compute_slices;
    return (struct attributes){engines_of(profile), slices, slices, profile->memory_mib};
}

MIG_PROPERTY(nvmlDeviceGetGpuInstanceId, unsigned, target.mig.gpu_instance)
MIG_PROPERTY(nvmlDeviceGetComputeInstanceId, unsigned, target.mig.compute_instance)
MIG_PROPERTY(nvmlDeviceGetAttributes_v2, struct attributes, attributes_of(&target.profile))

/* GPU instances */

enum profile_key { BY_CONSTANT, BY_ID };

static status find_profile(handle device, enum profile_key key, unsigned value, struct mig_profile *out)
{
    struct header header;
    RESOLVE(target, device, 1 << GPU, out);
    REQUIRE(target.gpu.mig_enabled, NOT_SUPPORTED);
    /* nvml.h: callers may count upwards "until the API returns NVML_ERROR_INVALID_ARGUMENT". */
    REQUIRE(key == BY_ID || value < GPU_INSTANCE_PROFILE_COUNT, INVALID_ARGUMENT);
    TRY(read_header(&header));
    for (unsigned i = 0; i < header.mig_profile_count; i++) {
        TRY(READ_RECORD(out, mig_profiles, i));
        if ((key == BY_ID ? out->id : out->constant) == value)
            return SUCCESS;
    }
    return NOT_SUPPORTED;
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
        profile.id,         0, profile.compute_slices, most_instances(&profile), engines_of(&profile),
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
        engines_of(&profile), profile.memory_mib, "MIG ",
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
    *count = 0;
    for (const struct mig_device *mig = target.gpu.mig; mig < target.gpu.mig + target.gpu.mig_count; mig++) {
        TRY(READ_RECORD(&target.profile, mig_profiles, mig->profile));
        if (target.profile.id == profile_id && mig_device_is_visible(mig))
            out[(*count)++] = instance_handle(GPU_INSTANCE, target.position, mig);
    }
    return SUCCESS;
}

EXPORT status nvmlDeviceGetGpuInstanceById(handle device, unsigned id, handle *out)
{
    RESOLVE(target, device, 1 << GPU, out);
    REQUIRE(target.gpu.mig_enabled, NOT_SUPPORTED);
    for (const struct mig_device *mig = target.gpu.mig; mig < target.gpu.mig + target.gpu.mig_count; mig++) {
        if (mig->gpu_instance == id) {
            REQUIRE(mig_device_is_visible(mig), NO_PERMISSION);
            *out = instance_handle(GPU_INSTANCE, target.position, mig);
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
        target.mig.gpu_instance,
        target.profile.id,
        {target.mig.start, target.profile.memory_slices},
    };
    return SUCCESS;
}

/* Compute instances */

/* Indexed by NVML_COMPUTE_INSTANCE_PROFILE_*, which is also the profile's id. */
static const unsigned compute_profile_slices[] = {1, 2, 3, 4, 7};
enum { COMPUTE_PROFILES = sizeof compute_profile_slices / sizeof *compute_profile_slices };

static unsigned compute_profile_id(const struct mig_profile *profile)
{
    unsigned id = 0;
    while (compute_profile_slices[id] != profile->compute_slices)
        id++;
    return id;
}

EXPORT status nvmlGpuInstanceGetComputeInstanceProfileInfo(handle instance, unsigned id,
                                                           unsigned engine_profile,
                                                           struct compute_instance_profile *out)
{
    RESOLVE(target, instance, 1 << GPU_INSTANCE, out);
    REQUIRE(engine_profile == 0, INVALID_ARGUMENT);
    unsigned available = target.profile.compute_slices;
    REQUIRE(id < COMPUTE_PROFILES && compute_profile_slices[id] <= available, NOT_SUPPORTED);
    unsigned slices = compute_profile_slices[id];
    *out = (struct compute_instance_profile){id, slices, available / slices, engines_of(&target.profile)};
    out->engines.multiprocessors = target.profile.multiprocessors / available * slices;
    return SUCCESS;
}

EXPORT status nvmlGpuInstanceGetComputeInstanceProfileInfoV(handle instance, unsigned id,
                                                            unsigned engine_profile,
                                                            struct compute_instance_profile_v2 *out)
{
    RESOLVE(target, instance, 1 << GPU_INSTANCE, out);
    REQUIRE(out->version == (STRUCT_VERSION_2 | sizeof *out), STRUCT_VERSION_MISMATCH);
    TRY(nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, id, engine_profile, &out->profile));
    char *end = append(out->name, "MIG ");
    if (out->profile.slices < target.profile.compute_slices)
        end = append(append_number(end, out->profile.slices, 10, 1), "c.");
    append(end, target.profile.name);
    return SUCCESS;
}

EXPORT status nvmlGpuInstanceGetComputeInstances(handle instance, unsigned profile_id, handle *out,
                                                 unsigned *count)
{
    RESOLVE(target, instance, 1 << GPU_INSTANCE, out && count);
    *count = profile_id == compute_profile_id(&target.profile);
    if (*count)
        *out = instance_handle(COMPUTE_INSTANCE, target.position, &target.mig);
    return SUCCESS;
}

EXPORT status nvmlGpuInstanceGetComputeInstanceById(handle instance, unsigned id, handle *out)
{
    RESOLVE(target, instance, 1 << GPU_INSTANCE, out);
    REQUIRE(id == target.mig.compute_instance, NOT_FOUND);
    *out = instance_handle(COMPUTE_INSTANCE, target.position, &target.mig);
    return SUCCESS;
}

EXPORT status nvmlComputeInstanceGetInfo_v2(handle instance, struct compute_instance_info *out)
{
    RESOLVE(target, instance, 1 << COMPUTE_INSTANCE, out);
    *out = (struct compute_instance_info){
        gpu_handle(target.position),        instance_handle(GPU_INSTANCE, target.position, &target.mig),
        target.mig.compute_instance,        compute_profile_id(&target.profile),
        {0, target.profile.compute_slices},
    };
    return SUCCESS;
}
