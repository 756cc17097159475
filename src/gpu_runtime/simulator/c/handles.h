/* NVML's handles, and what they stand for. */
#pragma once

#include "state.h"

enum kind { GPU, MIG_DEVICE, GPU_INSTANCE, COMPUTE_INSTANCE, KINDS };
enum { COMPUTE_IDS = 8, INSTANCE_IDS = 16 * COMPUTE_IDS, ANY_DEVICE = 1 << GPU | 1 << MIG_DEVICE };

/* Only the addresses matter. They are real ones because Go's collector rejects made-up pointers. */
static char handles[KINDS][MAX_GPUS][INSTANCE_IDS];
static int init_count;

struct target {
    enum kind kind;
    unsigned position; /* The GPU's index on the host. */
    struct gpu gpu;
    struct gpu_instance instance; /* This and the rest are unset for a whole GPU. */
    struct mig_device mig;        /* Unset for a GPU instance too. */
    struct mig_profile profile;
};

static status begin(struct header *header)
{
    REQUIRE(init_count > 0, UNINITIALIZED);
    return read_header(header);
}

static handle gpu_handle(unsigned position)
{
    return &handles[GPU][position][0];
}

static handle instance_handle(enum kind kind, unsigned position, const struct mig_device *device)
{
    return &handles[kind][position][device->gpu_instance * COMPUTE_IDS + device->compute_instance];
}

static handle gpu_instance_handle(unsigned position, unsigned id)
{
    return &handles[GPU_INSTANCE][position][id * COMPUTE_IDS];
}

/* Finds, in the GPU's record that `target` has, the instance that a handle stands for. */
static status resolve_instance(handle object, struct target *target)
{
    const struct gpu *gpu = &target->gpu;
    unsigned slot = (object - &handles[0][0][0]) % INSTANCE_IDS, i = 0;
    if (target->kind == GPU)
        return SUCCESS;
    while (i < gpu->instance_count && gpu->instances[i].id != slot / COMPUTE_IDS)
        i++;
    REQUIRE(i < gpu->instance_count, INVALID_ARGUMENT);
    target->instance = gpu->instances[i];
    TRY(READ_RECORD(&target->profile, mig_profiles, target->instance.profile));
    if (target->kind == GPU_INSTANCE)
        return SUCCESS;
    for (const struct mig_device *mig = gpu->mig; mig < gpu->mig + gpu->mig_count; mig++) {
        if (instance_handle(target->kind, target->position, mig) == object) {
            target->mig = *mig;
            return SUCCESS;
        }
    }
    return INVALID_ARGUMENT;
}

/* Names a compute instance of so many slices, such as 3g.40gb or 1c.3g.40gb. */
static char *append_profile(char *end, const struct mig_profile *profile, unsigned slices)
{
    if (slices < profile->compute_slices)
        end = append(append_number(end, slices, 10, 1), "c.");
    return append(end, profile->name);
}

/* Fills in `target` for a handle of one of the kinds in the mask. This is where a GPU's fault strikes. */
static status resolve(handle object, unsigned kinds, struct target *target)
{
    struct header header;
    TRY(begin(&header));
    size_t offset = (size_t)object - (size_t)handles;
    REQUIRE(offset < sizeof handles, INVALID_ARGUMENT);
    target->kind = offset / sizeof handles[0];
    target->position = offset / INSTANCE_IDS % MAX_GPUS;
    REQUIRE(kinds & 1 << target->kind && target->position < header.gpu_count, INVALID_ARGUMENT);

    struct gpu *gpu = &target->gpu;
    size_t record = offsetof(struct state_file, gpus) + target->position * sizeof *gpu;
    TRY(read_with_fault(gpu, sizeof *gpu, record, &gpu->fault));
    return resolve_instance(object, target);
}

/* Declares `name` as what the handle stands for, or returns the error. `out` must not be NULL. */
#define RESOLVE(name, object, kinds, out) \
    struct target name;                   \
    TRY(resolve(object, kinds, &name));   \
    REQUIRE(out, INVALID_ARGUMENT)

/* The host's index of each GPU that this process may use. Of the faults, only UNLISTED shifts indices. */
struct visible {
    unsigned count, positions[MAX_GPUS];
};

static status list_visible(const struct header *header, struct visible *visible)
{
    visible->count = 0;
    for (unsigned position = 0; position < header->gpu_count; position++) {
        struct gpu gpu;
        TRY(READ_RECORD(&gpu, gpus, position));
        if (gpu.fault != UNLISTED && gpu_is_visible(&gpu))
            visible->positions[visible->count++] = position;
    }
    return SUCCESS;
}

static status begin_with_visible(struct visible *visible)
{
    struct header header;
    TRY(begin(&header));
    return list_visible(&header, visible);
}

static status give_handle(handle object, handle *out)
{
    RESOLVE(target, object, ANY_DEVICE, out);
    *out = object;
    return SUCCESS;
}

static status give_text(const char *text, char *out, unsigned size)
{
    REQUIRE(out, INVALID_ARGUMENT);
    REQUIRE(length(text) < size, INSUFFICIENT_SIZE);
    append(out, text);
    return SUCCESS;
}

/* Exports an older or newer name of a function. */
#define ALIAS(name, function) EXPORT extern __typeof__(function) name __attribute__((alias(#function)))
