/* Which processes have a GPU open. One that has registered for its events does, until it ends.
 *
 * Each holds a POSIX lock on the byte of the GPU's index in the file that counts the calls of nvmlInit.
 */
#pragma once

#include "state.h"

enum { F_GETLK = 5, F_SETLK = 6, F_RDLCK = 0, F_WRLCK = 1, F_UNLCK = 2 };

struct file_lock {
    short type, whence;
    long start, length;
    int pid;
};

/* Gives the type that the kernel leaves in the lock. The file stays open, since closing it ends our locks. */
static short lock_gpu(int command, short type, unsigned position)
{
    static long fd = -1;
    struct file_lock lock = {type, 0, position, 1, 0};
    if (fd < 0)
        fd = open_file(init_count_path, O_RDONLY);
    return system_call(SYS_FCNTL, fd, command, (long)&lock, 0) < 0 ? F_UNLCK : lock.type;
}

static void become_client(unsigned position)
{
    lock_gpu(F_SETLK, F_RDLCK, position);
}

static bool has_other_client(unsigned position)
{
    return lock_gpu(F_GETLK, F_WRLCK, position) != F_UNLCK;
}
