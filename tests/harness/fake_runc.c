/* Stands in for runc, and reports the process that it was handed as NUL-terminated KEY=VALUE records. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

extern char **environ;

int main(int argc, char **argv)
{
    char directory[4096];
    struct rusage usage;
    struct sigaction action;

    /* The peak survives exec, so it is that of the largest program which this process has been. */
    getrusage(RUSAGE_SELF, &usage);
    printf("peak_kib=%ld%c", usage.ru_maxrss, 0);
    printf("program=%s%c", argv[0], 0);
    printf("parent=%d%c", getppid(), 0);
    printf("cwd=%s%c", getcwd(directory, sizeof directory), 0);
    for (int i = 1; i < argc; i++)
        printf("argument=%s%c", argv[i], 0);
    for (char **entry = environ; *entry; entry++)
        printf("variable=%s%c", *entry, 0);
    for (int descriptor = 0; descriptor < 1024; descriptor++)
        if (fcntl(descriptor, F_GETFD) >= 0)
            printf("descriptor=%d%c", descriptor, 0);
    for (int number = 1; number < 32; number++)
        if (sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN)
            printf("ignored=%d%c", number, 0);
    return 0;
}
