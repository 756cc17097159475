/* WSL2's libdxcore.so, as far as it tells the driver stores. The layouts and numbers are those of d3dkmthk.h. */
#include "freestanding.h"
#include "version.h"

enum { INVALID_PARAMETER = (int)0xC000000D, BUFFER_TOO_SMALL = (int)0xC0000023 };
enum { DRIVER_VERSION = 13, QUERY_REGISTRY = 48, DRIVER_STORE_PATH = 2, BUFFER_OVERFLOW = 1, FIRST_HANDLE = 0x40000000 };

struct adapter {
    unsigned handle, luid[2], sources, precise;
};

struct enum_adapters {
    unsigned long long filter;
    unsigned count;
    struct adapter *adapters;
};

struct query {
    unsigned handle, type;
    void *data;
    unsigned size;
};

struct registry_info {
    unsigned type, flags;
    int value_name[260];
    unsigned value_type, adapter_index, output_size, status;
    unsigned long long output;
};

/* The adapters are one that is too old for WSL, another vendor's, and NVIDIA's. */
static char stores[3][260] = {"@OLD_STORE@", "@OTHER_STORE@", "@STORE@"};
static const unsigned wddm_versions[3] = {2600, 3100, 3200};

EXPORT int D3DKMTEnumAdapters3(struct enum_adapters *request)
{
    if (request->adapters && request->count < 3)
        return BUFFER_TOO_SMALL;
    /* With no buffer it gives the most that there could be. */
    request->count = request->adapters ? 3 : 16;
    for (unsigned i = 0; request->adapters && i < 3; i++)
        request->adapters[i].handle = FIRST_HANDLE + i;
    return 0;
}

EXPORT int D3DKMTQueryAdapterInfo(struct query *query)
{
    unsigned index = query->handle - FIRST_HANDLE;
    struct registry_info *info = query->data;
    if (index < 3 && query->type == DRIVER_VERSION && query->size == sizeof(unsigned)) {
        *(unsigned *)query->data = wddm_versions[index];
        return 0;
    }
    if (index >= 3 || query->type != QUERY_REGISTRY || query->size < sizeof *info || info->type != DRIVER_STORE_PATH)
        return INVALID_PARAMETER;
    unsigned characters = length(stores[index]) + 1;
    info->output_size = characters * sizeof(int);
    info->status = query->size < offsetof(struct registry_info, output) + info->output_size ? BUFFER_OVERFLOW : 0;
    for (unsigned i = 0; !info->status && i < characters; i++)
        ((int *)&info->output)[i] = stores[index][i];
    return 0;
}
