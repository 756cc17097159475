/* nvmlDeviceGetFieldValues, with the fields that give the driver's verdict on a GPU. The names are nvml.h's. */
#pragma once

#include "handles.h"

enum { FI_RESET_STATUS = 226, FI_DRAIN_AND_RESET_STATUS = 227, FI_GPU_RECOVERY_ACTION = 230 };
enum { ACTION_RESET = 1, ACTION_REBOOT = 2, ACTION_DRAIN_AND_RESET = 4, VALUE_TYPE_UNSIGNED_INT = 1 };

struct field_value {
    unsigned field, scope;
    long long timestamp, latency;
    unsigned type;
    status result;
    unsigned long long value;
};

/* The first two fields came with the header of CUDA 12.6, and the third with that of 12.8. */
static status read_field(unsigned field, unsigned action, unsigned long long *out)
{
    switch (field) {
    case FI_RESET_STATUS: *out = action == ACTION_RESET || action == ACTION_REBOOT; break;
    case FI_DRAIN_AND_RESET_STATUS: *out = action == ACTION_DRAIN_AND_RESET; break;
    case FI_GPU_RECOVERY_ACTION: *out = action; break;
    default: return NOT_SUPPORTED;
    }
    return cuda_version() >= (field == FI_GPU_RECOVERY_ACTION ? 12080 : 12060) ? SUCCESS : NOT_SUPPORTED;
}

EXPORT status nvmlDeviceGetFieldValues(handle device, int count, struct field_value *values)
{
    unsigned action;
    RESOLVE(target, device, 1 << GPU, values);
    TRY(READ_RECORD(&action, recovery_actions, target.position));
    for (struct field_value *value = values; value < values + count; value++) {
        value->type = VALUE_TYPE_UNSIGNED_INT;
        value->result = read_field(value->field, action, &value->value);
        if (value->result != SUCCESS)
            value->value = 0xdeadbeef; /* The header leaves it undefined. */
    }
    return SUCCESS;
}
