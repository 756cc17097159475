/* Event sets, which deliver injected XIDs. */
#pragma once

#include "clients.h"
#include "handles.h"

enum { SINGLE_BIT_ECC_EVENT = 1, DOUBLE_BIT_ECC_EVENT = 2, XID_EVENT = 8 };
enum { SUPPORTED_EVENTS = SINGLE_BIT_ECC_EVENT | DOUBLE_BIT_ECC_EVENT | XID_EVENT, MAX_EVENT_SETS = 64 };

static struct event_set {
    int in_use;
    unsigned next_xid;
    struct {
        bool wants_xids;
        unsigned first_xid; /* Those from before the registration are not delivered. */
    } gpus[MAX_GPUS];
} event_sets[MAX_EVENT_SETS];

static status check_event_set(const struct event_set *set)
{
    REQUIRE((size_t)set - (size_t)event_sets < sizeof event_sets, INVALID_ARGUMENT);
    return set->in_use ? SUCCESS : INVALID_ARGUMENT;
}

EXPORT status nvmlEventSetCreate(struct event_set **out)
{
    struct header header;
    TRY(begin(&header));
    REQUIRE(out, INVALID_ARGUMENT);
    for (struct event_set *set = event_sets; set < event_sets + MAX_EVENT_SETS; set++) {
        if (!__atomic_exchange_n(&set->in_use, 1, __ATOMIC_SEQ_CST)) {
            set->next_xid = header.xid_count;
            memset(set->gpus, 0, sizeof set->gpus);
            *out = set;
            return SUCCESS;
        }
    }
    return OUT_OF_MEMORY;
}

EXPORT status nvmlEventSetFree(struct event_set *set)
{
    TRY(check_event_set(set));
    __atomic_store_n(&set->in_use, 0, __ATOMIC_SEQ_CST);
    return SUCCESS;
}

EXPORT status nvmlDeviceGetSupportedEventTypes(handle device, unsigned long long *out)
{
    RESOLVE(target, device, 1 << GPU, out);
    *out = target.gpu.lacks_events ? 0 : SUPPORTED_EVENTS;
    return SUCCESS;
}

EXPORT status nvmlDeviceRegisterEvents(handle device, unsigned long long types, struct event_set *set)
{
    struct header header;
    RESOLVE(target, device, 1 << GPU, set);
    TRY(check_event_set(set));
    TRY(read_header(&header));
    REQUIRE(!target.gpu.lacks_events, NOT_SUPPORTED);
    REQUIRE(!(types & ~(unsigned long long)SUPPORTED_EVENTS), NOT_SUPPORTED);
    become_client(target.position);
    if (types & XID_EVENT && !set->gpus[target.position].wants_xids) {
        set->gpus[target.position].first_xid = header.xid_count;
        set->gpus[target.position].wants_xids = true;
    }
    return SUCCESS;
}

static status take_event(struct event_set *set, struct event *out)
{
    struct header header;
    TRY(begin(&header));
    if (set->next_xid + MAX_XIDS < header.xid_count)
        set->next_xid = header.xid_count - MAX_XIDS;
    while (set->next_xid < header.xid_count) {
        struct xid xid;
        unsigned number = set->next_xid++;
        TRY(READ_RECORD(&xid, xids, number % MAX_XIDS));
        if (set->gpus[xid.gpu].wants_xids && number >= set->gpus[xid.gpu].first_xid) {
            *out = (struct event){gpu_handle(xid.gpu), XID_EVENT, xid.number, xid.gpu_instance,
                                  xid.compute_instance};
            return SUCCESS;
        }
    }
    /* nvml.h: events that are ready come at once, and GPU_IS_LOST "if a GPU has fallen off the bus". */
    for (unsigned position = 0; position < header.gpu_count; position++) {
        struct gpu gpu;
        if (set->gpus[position].wants_xids) {
            TRY(READ_RECORD(&gpu, gpus, position));
            REQUIRE(gpu.fault != LOST, GPU_IS_LOST);
        }
    }
    return TIMEOUT;
}

EXPORT status nvmlEventSetWait_v2(struct event_set *set, struct event *out, unsigned timeout_ms)
{
    TRY(check_event_set(set));
    REQUIRE(out, INVALID_ARGUMENT);
    for (unsigned long waited = 0;; waited += POLL_MS) {
        status result = take_event(set, out);
        if (result != TIMEOUT || waited >= timeout_ms)
            return result;
        sleep_ms(POLL_MS);
    }
}
