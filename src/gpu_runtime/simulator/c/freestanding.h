/* The few system calls and string functions that code with no C library needs. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { O_RDONLY = 0, O_WRONLY = 1, O_APPEND = 02000, O_CLOEXEC = 02000000, AT_FDCWD = -100, LOCK_SH = 1 };
enum { R_OK = 4, O_CREAT = 0100, AT_REMOVEDIR = 0x200, LOCK_EX = 2 };
enum { EPERM = 1, EINTR = 4, ENXIO = 6, EACCES = 13 };

#if defined(__x86_64__)
enum {
    SYS_WRITE = 1,
    SYS_CLOSE = 3,
    SYS_PREAD = 17,
    SYS_PWRITE = 18,
    SYS_FCNTL = 72,
    SYS_MKDIRAT = 258,
    SYS_UNLINKAT = 263,
    SYS_NANOSLEEP = 35,
    SYS_FLOCK = 73,
    SYS_EXIT = 231,
    SYS_OPENAT = 257,
    SYS_FACCESSAT = 269
};

static inline long system_call(long number, long a, long b, long c, long d)
{
    register long r10 __asm__("r10") = d;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10) : "rcx", "r11", "memory");
    return number;
}
#define ENTRY_CODE "mov %rsp, %rdi\n call start_program"
#elif defined(__aarch64__)
enum {
    SYS_WRITE = 64,
    SYS_CLOSE = 57,
    SYS_PREAD = 67,
    SYS_PWRITE = 68,
    SYS_FCNTL = 25,
    SYS_MKDIRAT = 34,
    SYS_UNLINKAT = 35,
    SYS_NANOSLEEP = 101,
    SYS_FLOCK = 32,
    SYS_EXIT = 94,
    SYS_OPENAT = 56,
    SYS_FACCESSAT = 48
};

static inline long system_call(long number, long a, long b, long c, long d)
{
    register long x8 __asm__("x8") = number;
    register long x0 __asm__("x0") = a;
    register long x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c;
    register long x3 __asm__("x3") = d;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3) : "memory");
    return x0;
}
#define ENTRY_CODE "mov x0, sp\n bl start_program"
#endif

/* Makes `function(argc, argv)` the program's entry point. */
#define PROGRAM(function)                                                              \
    void start_program(long *stack)                                                    \
    {                                                                                  \
        system_call(SYS_EXIT, function((int)stack[0], (char **)(stack + 1)), 0, 0, 0); \
    }                                                                                  \
    __asm__(".pushsection .text\n .globl _start\n _start: " ENTRY_CODE "\n .popsection")

/* The compiler emits calls to these two for initialisers and assignments of structures. */
void *memset(void *target, int value, size_t size)
{
    for (volatile char *byte = target; size--; byte++)
        *byte = (char)value;
    return target;
}

void *memcpy(void *target, const void *source, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((volatile char *)target)[i] = ((const char *)source)[i];
    return target;
}

/* These return a negated errno on failure. */
static inline long open_file(const char *path, int flags)
{
    return system_call(SYS_OPENAT, AT_FDCWD, (long)path, flags | O_CLOEXEC, 0);
}

static inline long read_at(long fd, void *buffer, size_t size, size_t offset)
{
    return system_call(SYS_PREAD, fd, (long)buffer, (long)size, (long)offset);
}

static inline void close_file(long fd)
{
    system_call(SYS_CLOSE, fd, 0, 0, 0);
}

static inline void lock_file(long fd, int kind)
{
    while (system_call(SYS_FLOCK, fd, kind, 0, 0) == -EINTR) {
    }
}

static inline void sleep_ms(unsigned long milliseconds)
{
    long left[2] = {(long)(milliseconds / 1000), (long)(milliseconds % 1000 * 1000000)};
    while (system_call(SYS_NANOSLEEP, (long)left, (long)left, 0, 0) == -EINTR) {
    }
}

static inline size_t length(const char *text)
{
    size_t size = 0;
    while (text[size])
        size++;
    return size;
}

static inline long write_text(long fd, const char *text)
{
    return system_call(SYS_WRITE, fd, (long)text, (long)length(text), 0);
}

static inline bool starts_with(const char *text, const char *prefix)
{
    while (*prefix && *text == *prefix)
        text++, prefix++;
    return !*prefix;
}

static inline bool equal(const char *a, const char *b)
{
    return length(a) == length(b) && starts_with(a, b);
}

/* The appending functions write at `end`, terminate the string, and return its new end. */
static inline char *append(char *end, const char *text)
{
    while ((*end = *text++))
        end++;
    return end;
}

static inline char *append_number(char *end, unsigned number, unsigned base, int min_digits)
{
    if (number >= base || min_digits > 1)
        end = append_number(end, number / base, base, min_digits - 1);
    *end++ = "0123456789ABCDEF"[number % base];
    *end = 0;
    return end;
}
