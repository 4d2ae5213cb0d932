#include "stack.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#define MACHINE_FRAMES 20
#define PYTHON_FRAMES 8

/* These are there only in a Python process. */
#define WEAK __attribute__((weak))
WEAK int Py_IsInitialized(void), PyGILState_Check(void), PyGC_Disable(void), PyGC_Enable(void);
WEAK void *PyErr_Occurred(void), *PyEval_GetFrame(void), *PyFrame_GetBack(void *), *PyFrame_GetCode(void *);
WEAK void *PyObject_GetAttrString(void *, const char *), PyErr_Clear(void), Py_DecRef(void *);
WEAK int PyFrame_GetLineNumber(void *);
WEAK const char *PyUnicode_AsUTF8(void *);

struct lines {
    char *text;
    size_t length;
    size_t size;
};

static void add_line(struct lines *lines, const char *format, size_t number, const char *path)
{
    size_t wanted = snprintf(lines->text + lines->length, lines->size - lines->length, format, number, path);
    if (lines->length + wanted < lines->size)
        lines->length += wanted;
}

struct module {
    uintptr_t sought;
    uintptr_t base;
    const char *name; /* empty for the program, and NULL if the address is in no module */
};

#if __GLIBC_PREREQ(2, 35)

/* It takes no lock. We may be inside free, which dlclose calls with the lock of dl_iterate_phdr held. */
static struct module module_of(const void *address)
{
    struct dl_find_object found;
    if (_dl_find_object((void *)address, &found))
        return (struct module){ 0 };
    return (struct module){ .base = found.dlfo_link_map->l_addr, .name = found.dlfo_link_map->l_name };
}

#else

static int match_module(struct dl_phdr_info *info, size_t size, void *argument)
{
    struct module *module = argument;
    (void)size;
    for (const ElfW(Phdr) *part = info->dlpi_phdr; part < info->dlpi_phdr + info->dlpi_phnum; part++)
        if (part->p_type == PT_LOAD && module->sought - info->dlpi_addr - part->p_vaddr < part->p_memsz)
            *module = (struct module){ module->sought, info->dlpi_addr, info->dlpi_name };
    return module->name != NULL;
}

/* dladdr would search the symbols too, which takes far longer. */
static struct module module_of(const void *address)
{
    struct module module = { .sought = (uintptr_t)address };
    dl_iterate_phdr(match_module, &module);
    return module;
}

#endif

static char program[PATH_MAX];

/* /proc/self/exe goes with the main thread. The first backtrace loads a library, which a signal handler must not do. */
static void prepare(void)
{
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0 &&
        readlink("/proc/thread-self/exe", program, sizeof program - 1) < 0)
        return;
    backtrace(&(void *){ NULL }, 1);
}

void prepare_to_describe_stacks(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare);
}

static void add_machine_frames(struct lines *lines, bool in_signal_handler)
{
    prepare_to_describe_stacks();
    if (!*program)
        return;
    void *frames[MACHINE_FRAMES];
    int count = backtrace(frames, MACHINE_FRAMES), first = 0;
    /* A sanitizer wraps backtrace, so ours need not be the innermost. */
    const char *own = module_of(module_of).name;
    while (first < count && module_of(frames[first]).name != own)
        first++;
    while (first < count && module_of(frames[first]).name == own)
        first++;
    first += in_signal_handler; /* the kernel's trampoline */

    for (int i = first; i < count; i++) {
        /* A return address belongs to the line after the call. An interrupted frame has the instruction itself. */
        const char *address = (const char *)frames[i] - !(in_signal_handler && i == first);
        struct module module = module_of(address);
        if (module.name)
            add_line(lines, "0x%zx %s\n", (uintptr_t)address - module.base, *module.name ? module.name : program);
    }
}

static void add_python_frame(struct lines *lines, void *frame)
{
    void *code = PyFrame_GetCode(frame), *name = PyObject_GetAttrString(code, "co_filename");
    const char *path = name ? PyUnicode_AsUTF8(name) : NULL;
    if (path)
        add_line(lines, "%zu %s\n", PyFrame_GetLineNumber(frame), path);
    PyErr_Clear();
    Py_DecRef(name);
    Py_DecRef(code);
}

static bool is_in_python(void)
{
    return PyGC_Disable && Py_IsInitialized() && PyGILState_Check() && !PyErr_Occurred();
}

uint64_t python_line_key(void)
{
    if (!is_in_python())
        return 0;
    int collecting = PyGC_Disable();
    void *frame = PyEval_GetFrame(), *code = frame ? PyFrame_GetCode(frame) : NULL;
    uint64_t key = frame ? (uintptr_t)code << 16 ^ (uint64_t)PyFrame_GetLineNumber(frame) : 0;
    Py_DecRef(code);
    if (collecting)
        PyGC_Enable();
    return key;
}

/* For a program that uses pyverbs, the native frames show only the interpreter. */
static void add_python_frames(struct lines *lines)
{
    if (!is_in_python())
        return;
    int collecting = PyGC_Disable(); /* a collection could call verbs from inside this one */
    void *frame = PyEval_GetFrame(), *owned = NULL;
    for (int depth = 0; frame && depth < PYTHON_FRAMES; depth++) {
        add_python_frame(lines, frame);
        frame = PyFrame_GetBack(frame);
        Py_DecRef(owned);
        owned = frame;
    }
    Py_DecRef(owned);
    if (collecting)
        PyGC_Enable();
}

size_t describe_stack(char *text, size_t size, bool in_signal_handler)
{
    struct lines lines = { text, 0, size / 2 };
    add_machine_frames(&lines, in_signal_handler);
    lines.size = size;
    if (!in_signal_handler)
        add_python_frames(&lines);
    return lines.length;
}

size_t describe_machine_stack(char *text, size_t size)
{
    struct lines lines = { text, 0, size };
    add_machine_frames(&lines, false);
    return lines.length;
}
