/* Leads the Linux driver's code to another platform's nodes and files. Include it first. */
#pragma once

#include "freestanding.h"

/* Where a container has the node's state, and the one node of all GPUs. That is empty if they have their own. */
static char state_in_container[256] = "@STATE_IN_CONTAINER@";
static char only_node[64] = "@ONLY_NODE@";

static inline long open_on_platform(const char *path, int flags)
{
    if (starts_with(path, "/lib/firmware/nvidia/"))
        path = state_in_container;
    else if (only_node[0] && starts_with(path, "/dev/nvidia"))
        path = only_node;
    return open_file(path, flags);
}

#define open_file open_on_platform
