/* Every driver program that has no source of its own: says what it is, and succeeds. */
#include "freestanding.h"

static char driver_version[32] = "@DRIVER_VERSION@";

static int run(int argc, char **argv)
{
    write_text(1, argc ? argv[0] : "");
    write_text(1, ": simulated, driver ");
    write_text(1, driver_version);
    write_text(1, "\n");
    return 0;
}

PROGRAM(run);
