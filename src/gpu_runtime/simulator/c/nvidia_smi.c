/* nvidia-smi. Like the real one it finds NVML by name, so running it tests the loader's set-up. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "nvml.h"

enum { TEXT_SIZE = 96, MAX_FIELDS = 32 };
enum { EXIT_USAGE = 2, EXIT_NO_DEVICES = 6, EXIT_NO_LIBRARY = 12, EXIT_OTHER = 255 };

static void *nvml;

/* Calls an NVML function with the given parameter types. */
#define NVML(name, ...) ((status (*)(__VA_ARGS__))dlsym(nvml, "nvml" #name))

static void check(status result, const char *failure)
{
    if (result == SUCCESS)
        return;
    const char *(*describe)(status) = dlsym(nvml, "nvmlErrorString");
    printf("%s: %s\n", failure, describe(result));
    exit(result == UNKNOWN ? EXIT_OTHER : (int)result);
}

/* Fields */

static bool with_units = true;

static status get_name(handle device, char *text)
{
    return NVML(DeviceGetName, handle, char *, unsigned)(device, text, TEXT_SIZE);
}

static status get_uuid(handle device, char *text)
{
    return NVML(DeviceGetUUID, handle, char *, unsigned)(device, text, TEXT_SIZE);
}

static status get_driver_version(handle device, char *text)
{
    (void)device;
    return NVML(SystemGetDriverVersion, char *, unsigned)(text, TEXT_SIZE);
}

static status get_index(handle device, char *text)
{
    unsigned index = 0;
    status result = NVML(DeviceGetIndex, handle, unsigned *)(device, &index);
    snprintf(text, TEXT_SIZE, "%u", index);
    return result;
}

static status get_bus_id(handle device, char *text)
{
    struct pci_info pci = {0};
    status result = NVML(DeviceGetPciInfo_v3, handle, struct pci_info *)(device, &pci);
    snprintf(text, TEXT_SIZE, "%s", pci.bus_id);
    return result;
}

static status get_memory(handle device, char *text)
{
    struct memory memory = {0};
    status result = NVML(DeviceGetMemoryInfo, handle, struct memory *)(device, &memory);
    snprintf(text, TEXT_SIZE, "%llu%s", memory.total >> 20, with_units ? " MiB" : "");
    return result;
}

static status get_compute_capability(handle device, char *text)
{
    int major = 0, minor = 0;
    status result = NVML(DeviceGetCudaComputeCapability, handle, int *, int *)(device, &major, &minor);
    snprintf(text, TEXT_SIZE, "%d.%d", major, minor);
    return result;
}

/* By nvmlComputeMode_t. -c takes them in any case. */
static const char *const compute_modes[] = {"Default", "Exclusive_Thread", "Prohibited", "Exclusive_Process"};

static status get_compute_mode(handle device, char *text)
{
    unsigned mode = 0;
    status result = NVML(DeviceGetComputeMode, handle, unsigned *)(device, &mode);
    snprintf(text, TEXT_SIZE, "%s", compute_modes[mode]);
    return result;
}

typedef status getter(handle, char *);

static const struct field {
    const char *name, *alias, *unit;
    getter *get;
} fields[] = {
    {"index", "index", "", get_index},
    {"uuid", "gpu_uuid", "", get_uuid},
    {"pci.bus_id", "gpu_bus_id", "", get_bus_id},
    {"name", "gpu_name", "", get_name},
    {"driver_version", "driver_version", "", get_driver_version},
    {"memory.total", "memory.total", " [MiB]", get_memory},
    {"compute_cap", "compute_cap", "", get_compute_capability},
    {"compute_mode", "compute_mode", "", get_compute_mode},
};

static const struct field *find_field(const char *name)
{
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        if (!strcmp(name, fields[i].name) || !strcmp(name, fields[i].alias))
            return &fields[i];
    printf("Field \"%s\" is not a valid field to query.\n", name);
    exit(EXIT_USAGE);
}

struct text {
    char value[TEXT_SIZE];
};

static struct text ask(getter *get, handle device)
{
    struct text text;
    status result = get(device, text.value);
    if (result == NOT_SUPPORTED)
        return (struct text){"[N/A]"};
    check(result, "Unable to query the device");
    return text;
}

/* Reports */

static const struct field *columns[MAX_FIELDS];
static unsigned column_count;

static void print_mig_devices(handle gpu)
{
    handle device;
    for (unsigned i = 0; !NVML(DeviceGetMigDeviceHandleByIndex, handle, unsigned, handle *)(gpu, i, &device);
         i++) {
        struct text name = ask(get_name, device);
        printf("  MIG %-11s Device %2u: (UUID: %s)\n", strrchr(name.value, ' ') + 1, i,
               ask(get_uuid, device).value);
    }
}

static void print_list_entry(unsigned index, handle gpu)
{
    printf("GPU %u: %s (UUID: %s)\n", index, ask(get_name, gpu).value, ask(get_uuid, gpu).value);
    print_mig_devices(gpu);
}

static void print_csv_header(void)
{
    for (unsigned i = 0; i < column_count; i++)
        printf("%s%s%s", columns[i]->name, columns[i]->unit, i + 1 < column_count ? ", " : "\n");
}

static void print_csv_row(unsigned index, handle gpu)
{
    (void)index;
    for (unsigned i = 0; i < column_count; i++)
        printf("%s%s", ask(columns[i]->get, gpu).value, i + 1 < column_count ? ", " : "\n");
}

static void print_summary_header(void)
{
    int cuda = 0;
    check(NVML(SystemGetCudaDriverVersion, int *)(&cuda), "Unable to query the CUDA version");
    struct text driver = ask(get_driver_version, NULL);
    printf("NVIDIA-SMI %s (simulated)   Driver Version: %s   CUDA Version: %d.%d\n\n", driver.value,
           driver.value, cuda / 1000, cuda % 1000 / 10);
    printf("%3s  %-26s %-17s %10s\n", "GPU", "Name", "Bus-Id", "Memory");
}

static void print_summary_row(unsigned index, handle gpu)
{
    printf("%3u  %-26s %-17s %10s\n", index, ask(get_name, gpu).value, ask(get_bus_id, gpu).value,
           ask(get_memory, gpu).value);
    print_mig_devices(gpu);
}

/* Changes */

static const char *new_value;

static void set_compute_mode(unsigned index, handle gpu)
{
    unsigned mode = 0;
    while (mode < 4 && strcasecmp(new_value, compute_modes[mode]) && strcmp(new_value, (char[]){'0' + mode, 0}))
        mode++;
    check(NVML(DeviceSetComputeMode, handle, unsigned)(gpu, mode), "Unable to set the compute mode");
    printf("Set compute mode to %s for GPU %u.\n", new_value, index);
}

static void set_time_slice(unsigned index, handle gpu)
{
    unsigned length = strlen(new_value) == 1 ? (unsigned)(*new_value - '0') : ~0u;
    check(NVML(SimulatedSetTimeSlice, handle, unsigned)(gpu, length), "Failed to set timeslice policy");
    printf("Set timeslice policy to %u for GPU %u.\n", length, index);
}

/* The GPU that -i names, by its index or its UUID. */
static int print_one(const char *id, void (*print)(unsigned, handle))
{
    handle gpu;
    unsigned index = 0;
    status result = strspn(id, "0123456789") == strlen(id)
        ? NVML(DeviceGetHandleByIndex_v2, unsigned, handle *)(atoi(id), &gpu)
        : NVML(DeviceGetHandleByUUID, const char *, handle *)(id, &gpu);
    if (result == NOT_FOUND || result == INVALID_ARGUMENT) {
        puts("No devices were found");
        return EXIT_NO_DEVICES;
    }
    check(result, "Unable to determine the device handle");
    NVML(DeviceGetIndex, handle, unsigned *)(gpu, &index);
    print(index, gpu);
    return 0;
}

static const char *chosen_id;

/* A GPU that fails does not hide the others. */
static int print_gpus(unsigned count, void (*print)(unsigned, handle))
{
    if (chosen_id)
        return print_one(chosen_id, print);
    int exit_status = 0;
    for (unsigned index = 0; index < count; index++) {
        handle gpu;
        status result = NVML(DeviceGetHandleByIndex_v2, unsigned, handle *)(index, &gpu);
        if (result == SUCCESS) {
            print(index, gpu);
        } else {
            const char *(*describe)(status) = dlsym(nvml, "nvmlErrorString");
            printf("Unable to determine the device handle for GPU %u: %s\n", index, describe(result));
            exit_status = result;
        }
    }
    return exit_status;
}

static char *option_value(char *argument, const char *option)
{
    return strncmp(argument, option, strlen(option)) ? NULL : argument + strlen(option);
}

int main(int argc, char **argv)
{
    bool list = false;
    char *query = NULL, *format = NULL, *value;
    void (*change)(unsigned, handle) = NULL;
    bool is_policy = argc > 1 && !strcmp(argv[1], "compute-policy");
    for (int i = 1 + is_policy; i < argc; i++) {
        if (!strcmp(argv[i], "-i") && i + 1 < argc) {
            chosen_id = argv[++i];
        } else if (!strcmp(argv[i], is_policy ? "--set-timeslice" : "-c") && i + 1 < argc) {
            change = is_policy ? set_time_slice : set_compute_mode;
            new_value = argv[++i];
        } else if (!strcmp(argv[i], "-L") || !strcmp(argv[i], "--list-gpus")) {
            list = true;
        } else if ((value = option_value(argv[i], "--query-gpu="))) {
            query = value;
        } else if ((value = option_value(argv[i], "--format="))) {
            format = value;
        } else {
            printf("The simulated nvidia-smi has no option %s. It takes -L, -i, -c, "
                   "compute-policy --set-timeslice, or --query-gpu= with --format=csv.\n",
                   argv[i]);
            return EXIT_USAGE;
        }
    }
    if (query) {
        if (!format || !strstr(format, "csv")) {
            puts("--query-gpu needs --format=csv.");
            return EXIT_USAGE;
        }
        with_units = !strstr(format, "nounits");
        for (char *name = strtok(query, ","); name && column_count < MAX_FIELDS; name = strtok(NULL, ","))
            columns[column_count++] = find_field(name);
    }

    if (!(nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW))) {
        printf("NVIDIA-SMI couldn't find libnvidia-ml.so library in your system: %s\n", dlerror());
        return EXIT_NO_LIBRARY;
    }
    unsigned count;
    check(NVML(Init_v2, void)(), "Failed to initialize NVML");
    check(NVML(DeviceGetCount_v2, unsigned *)(&count), "Unable to count the devices");
    if (!count) {
        puts(list ? "No devices found." : "No devices were found");
        return EXIT_NO_DEVICES;
    }
    if (change)
        return print_gpus(count, change);
    if (list)
        return print_gpus(count, print_list_entry);
    if (!query) {
        print_summary_header();
        return print_gpus(count, print_summary_row);
    }
    if (!strstr(format, "noheader"))
        print_csv_header();
    return print_gpus(count, print_csv_row);
}
