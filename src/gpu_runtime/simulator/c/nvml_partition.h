/* Changing the MIG mode, and creating and destroying instances. The rules and the errors are nvml.h's.
 *
 * A change is written to the node's own directory, so in a container it needs that mounted at the same path.
 */
#pragma once

#include "nvml_mig.h"
#include "nvml_usage.h"

enum { MIG_CONFIG_MINOR = 1, AMPERE = 7, NO_INSTANCE = -1 };

/* Gives the path of the directory that is `levels` above the state file, and its end. */
static char *above_state(char *path, unsigned levels)
{
    char *end = append(path, host_state_path);
    while (levels)
        levels -= *--end == '/';
    *end = 0;
    return end;
}

/* Makes or removes the capability file of an instance, as procfs.py does. `device` is NULL for a GPU instance. */
static void show_in_procfs(const struct gpu *gpu, unsigned id, const struct mig_device *device, bool exists)
{
    char path[sizeof host_state_path + 96], text[96];
    char *end = append(above_state(path, 2), "/proc/driver/nvidia/capabilities/gpu");
    end = append_number(append(append_number(end, gpu->minor, 10, 1), "/mig/gi"), id, 10, 1);
    if (device)
        end = append_number(append(end, "/ci"), device->compute_instance, 10, 1);
    if (exists)
        system_call(SYS_MKDIRAT, AT_FDCWD, (long)path, 0755, 0);
    append(end, "/access");
    if (exists) {
        unsigned minor = device ? device->cap_minors[1] : instance_cap_minor(gpu, id);
        append(append_number(append(text, "DeviceFileMinor: "), minor, 10, 1),
               "\nDeviceFileMode: 292\nDeviceFileModify: 1\n");
        long fd = system_call(SYS_OPENAT, AT_FDCWD, (long)path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
        write_text(fd, text);
        close_file(fd);
    } else {
        system_call(SYS_UNLINKAT, AT_FDCWD, (long)path, 0, 0);
        *end = 0;
        system_call(SYS_UNLINKAT, AT_FDCWD, (long)path, AT_REMOVEDIR, 0);
    }
}

struct order {
    unsigned value; /* A mode, or a profile's id. */
    const struct placement *placement;
    void *out;
};
typedef status (*change)(struct target *, const struct order *);

/* Applies `apply` to a GPU's record under the lock that node.py takes, and stores the record if that succeeds. */
static status change_gpu(handle object, enum kind kind, change apply, struct order order)
{
    char directory[sizeof host_state_path];
    RESOLVE(target, object, 1 << kind, order.out);
    REQUIRE(target.gpu.mig_capable, NOT_SUPPORTED);
    REQUIRE(may_open("/dev/nvidia-caps/nvidia-cap", MIG_CONFIG_MINOR), NO_PERMISSION);
    long state = open_file(host_state_path, O_WRONLY);
    REQUIRE(state >= 0, NO_PERMISSION);
    sleep_ms(target.gpu.change_ms);

    above_state(directory, 1);
    long lock = open_file(directory, O_RDONLY);
    lock_file(lock, LOCK_EX);
    status result = READ_RECORD(&target.gpu, gpus, target.position);
    if (result == SUCCESS)
        result = resolve_instance(object, &target);
    if (result == SUCCESS)
        result = apply(&target, &order);
    if (result == SUCCESS) {
        size_t offset = offsetof(struct state_file, gpus) + target.position * sizeof target.gpu;
        lock_file(state, LOCK_EX);
        system_call(SYS_PWRITE, state, (long)&target.gpu, sizeof target.gpu, (long)offset);
    }
    close_file(state);
    close_file(lock);
    return result;
}

/* The mode */

static status set_mode(struct target *target, const struct order *order)
{
    struct gpu *gpu = &target->gpu;
    status *activation = order->out;
    *activation = SUCCESS;
    if (order->value != gpu->mig_enabled) {
        /* `nvidia-smi -mig 0` says "In use by another client" while there are instances, and nothing is pending. */
        REQUIRE(!gpu->instance_count, IN_USE);
        if (gpu->pid || has_other_client(target->position))
            *activation = IN_USE;
        else if (gpu->lacks_reset && gpu->architecture == AMPERE)
            *activation = RESET_REQUIRED;
        else
            gpu->mig_enabled = order->value;
    }
    gpu->mig_pending = order->value;
    return SUCCESS;
}

EXPORT status nvmlDeviceSetMigMode(handle device, unsigned mode, status *activation)
{
    REQUIRE(mode <= 1, INVALID_ARGUMENT);
    return change_gpu(device, GPU, set_mode, (struct order){mode, NULL, activation});
}

/* GPU instances */

static unsigned slice_mask(unsigned start, unsigned size)
{
    return ((1u << size) - 1) << start;
}

static status create_gpu_instance(struct target *target, const struct order *order)
{
    struct gpu *gpu = &target->gpu;
    struct mig_profile profile, other;
    unsigned index, taken = 0, alike = 0;
    REQUIRE(gpu->mig_enabled, NOT_SUPPORTED);
    REQUIRE(profile_of_gpu(gpu, BY_ID, order->value, &profile, &index) == SUCCESS, INVALID_ARGUMENT);
    for (unsigned i = 0; i < gpu->instance_count; i++) {
        TRY(READ_RECORD(&other, mig_profiles, gpu->instances[i].profile));
        taken |= slice_mask(gpu->instances[i].start, other.memory_slices);
        alike += other.id == profile.id;
    }
    unsigned starts = profile.start_mask;
    if (order->placement) {
        REQUIRE(order->placement->start < MEMORY_SLICES, INVALID_ARGUMENT);
        starts &= 1u << order->placement->start;
        REQUIRE(starts && order->placement->size == profile.memory_slices, INVALID_ARGUMENT);
    }
    REQUIRE(alike < most_instances(&profile), INSUFFICIENT_RESOURCES);
    for (unsigned start = MEMORY_SLICES; start--;) {
        if (starts >> start & 1 && !(taken & slice_mask(start, profile.memory_slices))) {
            unsigned id = profile.instance_ids[start];
            gpu->instances[gpu->instance_count++] = (struct gpu_instance){index, id, start};
            show_in_procfs(gpu, id, NULL, true);
            *(handle *)order->out = gpu_instance_handle(target->position, id);
            return SUCCESS;
        }
    }
    return INSUFFICIENT_RESOURCES;
}

EXPORT status nvmlDeviceCreateGpuInstance(handle device, unsigned profile_id, handle *out)
{
    return change_gpu(device, GPU, create_gpu_instance, (struct order){profile_id, NULL, out});
}

EXPORT status nvmlDeviceCreateGpuInstanceWithPlacement(handle device, unsigned profile_id,
                                                       const struct placement *placement, handle *out)
{
    REQUIRE(placement, INVALID_ARGUMENT);
    return change_gpu(device, GPU, create_gpu_instance, (struct order){profile_id, placement, out});
}

static status destroy_gpu_instance(struct target *target, const struct order *order)
{
    struct gpu *gpu = &target->gpu;
    unsigned kept = 0;
    (void)order;
    for (unsigned i = 0; i < gpu->mig_count; i++)
        REQUIRE(gpu->mig[i].gpu_instance != target->instance.id, IN_USE);
    for (unsigned i = 0; i < gpu->instance_count; i++)
        if (gpu->instances[i].id != target->instance.id)
            gpu->instances[kept++] = gpu->instances[i];
    gpu->instance_count = kept;
    show_in_procfs(gpu, target->instance.id, NULL, false);
    return SUCCESS;
}

EXPORT status nvmlGpuInstanceDestroy(handle instance)
{
    return change_gpu(instance, GPU_INSTANCE, destroy_gpu_instance, (struct order){.out = &instance});
}

/* Compute instances */

/* Each gets a UUID that no earlier one had. */
static void name_device(struct gpu *gpu, struct mig_device *device)
{
    append(append_number(append(device->uuid, "MIG-"), ++gpu->mig_serial * 2654435761u, 16, 8), gpu->uuid + 12);
    for (char *digit = device->uuid + 4; digit < device->uuid + 12; digit++)
        *digit |= 0x20;
}

static status create_compute_instance(struct target *target, const struct order *order)
{
    struct gpu *gpu = &target->gpu;
    unsigned used_ids = 0, taken = 0, id = 0, start = 0;
    REQUIRE(order->value < COMPUTE_PROFILES, INVALID_ARGUMENT);
    unsigned slices = compute_profile_slices[order->value], room = target->profile.compute_slices;
    REQUIRE(slices <= room && !gpu->lacks_compute_instances, NOT_SUPPORTED);
    for (const struct mig_device *mig = gpu->mig; mig < gpu->mig + gpu->mig_count; mig++) {
        if (mig->gpu_instance == target->instance.id) {
            used_ids |= 1u << mig->compute_instance;
            taken |= slice_mask(mig->compute_start, mig->compute_slices);
        }
    }
    while (start + slices <= room && taken & slice_mask(start, slices))
        start++;
    REQUIRE(start + slices <= room, INSUFFICIENT_RESOURCES);
    while (used_ids >> id & 1)
        id++;
    unsigned minor = instance_cap_minor(gpu, target->instance.id);
    struct mig_device *device = &gpu->mig[gpu->mig_count++];
    *device = (struct mig_device){
        "", target->instance.id, id, {minor, minor + 1 + id}, start, slices, 0,
    };
    name_device(gpu, device);
    show_in_procfs(gpu, device->gpu_instance, device, true);
    *(handle *)order->out = instance_handle(COMPUTE_INSTANCE, target->position, device);
    return SUCCESS;
}

EXPORT status nvmlGpuInstanceCreateComputeInstance(handle instance, unsigned profile_id, handle *out)
{
    return change_gpu(instance, GPU_INSTANCE, create_compute_instance, (struct order){profile_id, NULL, out});
}

static status destroy_compute_instance(struct target *target, const struct order *order)
{
    struct gpu *gpu = &target->gpu;
    unsigned kept = 0;
    (void)order;
    REQUIRE(!target->mig.pid, IN_USE);
    for (unsigned i = 0; i < gpu->mig_count; i++)
        if (!equal(gpu->mig[i].uuid, target->mig.uuid))
            gpu->mig[kept++] = gpu->mig[i];
    gpu->mig_count = kept;
    show_in_procfs(gpu, target->mig.gpu_instance, &target->mig, false);
    return SUCCESS;
}

EXPORT status nvmlComputeInstanceDestroy(handle instance)
{
    return change_gpu(instance, COMPUTE_INSTANCE, destroy_compute_instance, (struct order){.out = &instance});
}

/* Who keeps them busy. A GPU's handle gives the processes of all its MIG devices. */

EXPORT status nvmlDeviceGetComputeRunningProcesses_v3(handle device, unsigned *count, struct process *out)
{
    RESOLVE(target, device, ANY_DEVICE, count);
    struct process found[1 + MAX_MIG_DEVICES];
    unsigned room = *count, total = 0;
    if (target.kind == GPU && target.gpu.mig_enabled)
        REQUIRE(may_inspect(), NO_PERMISSION);
    if (target.kind == GPU && target.gpu.pid)
        found[total++] = (struct process){target.gpu.pid, memory_of(target.gpu.pid), NO_INSTANCE, NO_INSTANCE};
    for (const struct mig_device *mig = target.gpu.mig; mig < target.gpu.mig + target.gpu.mig_count; mig++)
        if (mig->pid && (target.kind == GPU || equal(mig->uuid, target.mig.uuid)))
            found[total++] = (struct process){mig->pid, memory_of(mig->pid), mig->gpu_instance, mig->compute_instance};
    *count = total;
    REQUIRE(total <= room, INSUFFICIENT_SIZE);
    REQUIRE(out || !total, INVALID_ARGUMENT);
    memcpy(out, found, total * sizeof *found);
    return SUCCESS;
}
