/* What a vGPU guest is told of its licence. The structures are nvml.h's nvmlGridLicensableFeatures_t. */
#pragma once

#include "handles.h"

enum licence { NOT_VIRTUAL, UNLICENSED, LICENSED };
enum { VIRTUALIZATION_NONE = 0, VIRTUALIZATION_VGPU = 2, FEATURE_COMPUTE = 4 };

struct licensable_feature {
    unsigned code, state;
    char info[128], product[128];
    unsigned enabled, expiry[4];
};

struct licensable_features {
    int is_supported;
    unsigned count;
    struct licensable_feature features[3];
};
_Static_assert(sizeof(struct licensable_features) == 860, "as in nvml.h");

EXPORT status nvmlDeviceGetVirtualizationMode(handle device, unsigned *out)
{
    unsigned licence;
    RESOLVE(target, device, 1 << GPU, out);
    TRY(READ_RECORD(&licence, licences, target.position));
    *out = licence == NOT_VIRTUAL ? VIRTUALIZATION_NONE : VIRTUALIZATION_VGPU;
    return SUCCESS;
}

EXPORT status nvmlDeviceGetGridLicensableFeatures_v4(handle device, struct licensable_features *out)
{
    unsigned licence;
    RESOLVE(target, device, 1 << GPU, out);
    TRY(READ_RECORD(&licence, licences, target.position));
    out->is_supported = out->count = licence != NOT_VIRTUAL;
    if (out->count) {
        struct licensable_feature *feature = out->features;
        feature->code = FEATURE_COMPUTE;
        feature->state = licence == LICENSED;
        feature->enabled = 1;
        append(feature->product, "NVIDIA Virtual Compute Server");
    }
    return SUCCESS;
}
