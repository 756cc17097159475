/* The part of NVML's binary interface that is simulated. */
#pragma once

typedef enum {
    SUCCESS = 0,
    UNINITIALIZED = 1,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NO_PERMISSION = 4,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    TIMEOUT = 10,
    GPU_IS_LOST = 15,
    RESET_REQUIRED = 16,
    VERSION_MISMATCH = 18,
    IN_USE = 19,
    OUT_OF_MEMORY = 20,
    INSUFFICIENT_RESOURCES = 23,
    STRUCT_VERSION_MISMATCH = 25,
    UNKNOWN = 999,
} status;

typedef const char *handle;

struct pci_info {
    char short_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
};

struct memory {
    unsigned long long total, free, used;
};

struct memory_v2 {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

struct utilization {
    unsigned gpu, memory;
};

struct engines {
    unsigned multiprocessors, copy, decoders, encoders, jpeg, optical_flow;
};

struct attributes {
    struct engines engines;
    unsigned gpu_instance_slices, compute_instance_slices;
    unsigned long long memory_mib;
};

struct placement {
    unsigned start, size;
};

struct gpu_instance_info {
    handle device;
    unsigned id, profile_id;
    struct placement placement;
};

struct compute_instance_info {
    handle device, gpu_instance;
    unsigned id, profile_id;
    struct placement placement;
};

struct gpu_instance_profile {
    unsigned id, supports_p2p, slices, max_instances;
    struct engines engines;
    unsigned long long memory_mib;
};

struct gpu_instance_profile_v2 {
    unsigned version, id, supports_p2p, slices, max_instances;
    struct engines engines;
    unsigned long long memory_mib;
    char name[96];
};

struct compute_instance_profile {
    unsigned id, slices, max_instances;
    struct engines engines;
};

struct compute_instance_profile_v2 {
    unsigned version;
    struct compute_instance_profile profile;
    char name[96];
};

struct process {
    unsigned pid;
    unsigned long long memory;
    unsigned gpu_instance, compute_instance;
};

struct fabric_info {
    unsigned char cluster_uuid[16];
    status result;
    unsigned clique_id;
    unsigned char state;
};

struct event {
    handle device;
    unsigned long long type, data;
    unsigned gpu_instance, compute_instance;
};
