/* nvidia-cuda-mps-control: the control daemon, and the front end that sends it commands.
 *
 * The options, the commands, the variables and the files are those of NVIDIA's Multi-Process Service manual
 * ("Tools and Interface Reference"). The two errors, and the form of the answers, are as users have reported
 * them. It starts no server, since nothing here runs CUDA. The protocol on the socket is our own.
 */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { LINE_SIZE = 256, MAX_DEVICES = 64 };

static char driver_version[32] = "@DRIVER_VERSION@";
static struct sockaddr_un address = {.sun_family = AF_UNIX};
static double thread_percentage = 100;
static unsigned long long limits_mib[MAX_DEVICES];

static const char *setting(const char *variable, const char *fallback)
{
    return getenv(variable) ? getenv(variable) : fallback;
}

static const char *path_in(const char *directory, const char *name)
{
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    return path;
}

/* CUDA_VISIBLE_DEVICES renumbers the devices from 0. A UUID is accepted, and limits nothing, as was seen in
 * NVIDIA/k8s-device-plugin#572. */
static unsigned long long *limit_of(const char *device)
{
    static unsigned long long ignored;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    unsigned long count = visible ? 1 : MAX_DEVICES;
    for (; visible && *visible; visible++)
        count += *visible == ',' && count < MAX_DEVICES;
    if (!strncmp(device, "GPU-", 4) || !strncmp(device, "MIG-", 4))
        return ignored = 0, &ignored;
    char *end;
    unsigned long ordinal = strtoul(device, &end, 10);
    return !*end && ordinal < count ? &limits_mib[ordinal] : NULL;
}

/* Answers one command, and says whether the daemon goes on. */
static bool obey(const char *line, int peer)
{
    char device[LINE_SIZE], unit;
    double percentage;
    unsigned long long amount, *limit;
    if (!strcmp(line, "quit")) {
        return false;
    } else if (!strcmp(line, "get_default_active_thread_percentage")) {
        dprintf(peer, "%.1f\n", thread_percentage);
    } else if (sscanf(line, "set_default_active_thread_percentage %lf", &percentage) == 1 && percentage >= 0
               && percentage <= 100) {
        dprintf(peer, "%.1f\n", thread_percentage = percentage);
    } else if (sscanf(line, "set_default_device_pinned_mem_limit %255s %llu%c", device, &amount, &unit) == 3
               && (unit == 'M' || unit == 'G') && (limit = limit_of(device))) {
        *limit = unit == 'G' ? amount << 10 : amount;
    } else if (sscanf(line, "get_default_device_pinned_mem_limit %255s", device) == 1
               && (limit = limit_of(device))) {
        /* From 1 GiB on, the answer is rounded down. */
        dprintf(peer, "%llu%c\n", *limit >= 1024 ? *limit >> 10 : *limit, *limit >= 1024 ? 'G' : 'M');
    } else if (strcmp(line, "get_server_list")) {
        dprintf(peer, "Invalid command\n");
    }
    return true;
}

static int serve(const char *pipes, bool in_background)
{
    mkdir(pipes, 0777);
    int lock = open(path_in(pipes, "control_lock"), O_WRONLY | O_CREAT, 0666);
    if (lock >= 0 && flock(lock, LOCK_EX | LOCK_NB)) {
        fputs("An instance of this daemon is already running\n", stderr);
        return 1;
    }
    int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    unlink(address.sun_path);
    if (lock < 0 || bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 16)) {
        fprintf(stderr, "Cannot listen in %s: %s\n", pipes, strerror(errno));
        return 1;
    }
    chmod(address.sun_path, 0666);
    if (in_background && daemon(1, 0))
        return 1;

    int flags = O_WRONLY | O_CREAT;
    dprintf(open(path_in(pipes, "nvidia-cuda-mps-control.pid"), flags | O_TRUNC, 0644), "%d\n", getpid());
    const char *logs = setting("CUDA_MPS_LOG_DIRECTORY", "/var/log/nvidia-mps");
    int log = open(path_in(logs, "control.log"), flags | O_APPEND, 0644);
    dprintf(log, "[Control %d] Start (simulated, driver %s)\n", getpid(), driver_version);
    for (bool goes_on = true; goes_on;) {
        char line[LINE_SIZE] = {0};
        int peer = accept(listener, NULL, NULL);
        if (read(peer, line, sizeof line - 1) > 0) {
            dprintf(log, "[Control %d] Cmd:%s\n", getpid(), line);
            goes_on = obey(line, peer);
        }
        if (!goes_on)
            unlink(address.sun_path);
        close(peer);
    }
    unlink(path_in(pipes, "nvidia-cuda-mps-control.pid"));
    return 0;
}

/* A command that the daemon rejects still ends in status 0. */
static int send_commands(void)
{
    char line[LINE_SIZE];
    while (fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\n")] = 0;
        if (!*line)
            continue;
        int peer = socket(AF_UNIX, SOCK_SEQPACKET, 0);
        if (connect(peer, (struct sockaddr *)&address, sizeof address) || write(peer, line, strlen(line)) < 0) {
            fputs("Cannot find MPS control daemon process\n", stderr);
            return 1;
        }
        for (ssize_t size; (size = read(peer, line, sizeof line)) > 0;)
            fwrite(line, 1, size, stdout);
        close(peer);
    }
    return 0;
}

int main(int argc, char **argv)
{
    const char *pipes = setting("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps");
    bool background = false, foreground = false;
    for (int i = 1; i < argc; i++) {
        background |= !strcmp(argv[i], "-d");
        foreground |= !strcmp(argv[i], "-f");
        if (strcmp(argv[i], "-d") && strcmp(argv[i], "-f") && strcmp(argv[i], "-M")) {
            fprintf(stderr, "The simulated nvidia-cuda-mps-control has no option %s. It takes -d, -f and -M.\n", argv[i]);
            return 1;
        }
    }
    if (strlen(path_in(pipes, "control")) >= sizeof address.sun_path) {
        fputs("Cannot find MPS control daemon process\n", stderr);
        return 1;
    }
    strcpy(address.sun_path, path_in(pipes, "control"));
    signal(SIGPIPE, SIG_IGN);
    return background || foreground ? serve(pipes, background) : send_commands();
}
