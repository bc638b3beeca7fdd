/* Steers programs to our wrappers however they find the driver's functions: by linking (the wrappers are
 * exported), by dlsym, or by cuGetProcAddress, which the CUDA runtime uses even when linked statically. */
#include "floorplan.h"

#include <dlfcn.h>
#include <string.h>

extern struct hook __start_hooks[], __stop_hooks[];

/* For guard/guard.c. */
EXPORT bool floorplan_interposed;

typedef void *(*dlsym_function)(void *, const char *);

__attribute__((used)) dlsym_function libc_dlsym(void)
{
    static dlsym_function found;
    dlsym_function function = __atomic_load_n(&found, __ATOMIC_RELAXED);
    if (!function) {
        function = (dlsym_function)dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
        if (!function)
            stop("the C library has no dlsym");
        __atomic_store_n(&found, function, __ATOMIC_RELAXED);
    }
    return function;
}

void *find_symbol(void *handle, const char *symbol)
{
    void *found = libc_dlsym()(handle, symbol);
    __asm__ volatile("" : "+r"(found)); /* no tail call: RTLD_NEXT has to start from this library */
    return found;
}

static const char *library_of(const char *symbol)
{
    return symbol[0] == 'n' ? NVML_LIBRARY : CUDA_LIBRARY;
}

struct hook *hook_of(const char *symbol)
{
    for (struct hook *hook = __start_hooks; hook < __stop_hooks; hook++)
        if (strcmp(hook->symbol, symbol) == 0)
            return hook;
    return NULL;
}

void *driver_symbol(const char *symbol, void **cache)
{
    void *driver = dlopen(library_of(symbol), RTLD_LAZY);
    if (!driver)
        stop("the NVIDIA driver is not in this container: %s", dlerror());
    void *address = find_symbol(driver, symbol);
    if (!address)
        stop("the NVIDIA driver is too old: it has no %s", symbol);
    const struct hook *hook = hook_of(symbol);
    if (hook && address == hook->wrapper)
        address = hook->original;
    if (symbol[0] == 'c')
        __atomic_store_n(&floorplan_interposed, true, __ATOMIC_RELAXED);
    __atomic_store_n(cache, address, __ATOMIC_RELEASE);
    return address;
}

void require_success(const char *symbol, CUresult result)
{
    const char *name = NULL;
    if (result == CUDA_SUCCESS)
        return;
    DRIVER(cuGetErrorName)(result, &name);
    stop("%s failed with %s (%d)", symbol, name ? name : "an unknown error", result);
}

static void *loaded_driver(const char *symbol)
{
    return dlopen(library_of(symbol), RTLD_LAZY | RTLD_NOLOAD);
}

/* The hook that a dlsym call asks for, or NULL if the call is none of our business. */
__attribute__((used)) const struct hook *hook_for_dlsym(void *handle, const char *symbol)
{
    bool drivers = strncmp(symbol, "cu", 2) == 0 || strncmp(symbol, "nvml", 4) == 0;
    return !drivers || (handle == RTLD_NEXT && loaded_driver(symbol)) ? NULL : hook_of(symbol);
}

__attribute__((used)) void *hooked_dlsym(void *handle, const char *symbol, const struct hook *hook)
{
    void *driver = loaded_driver(symbol);
    void *original = driver ? find_symbol(driver, symbol) : NULL;
    void *found = find_symbol(handle, symbol);
    /* With no driver loaded, our exports must not make a program believe that there is one. */
    if (found == hook->wrapper && !original)
        found = find_symbol(RTLD_NEXT, symbol);
    return found && found == original ? hook->wrapper : found;
}

/* glibc finds dlsym's caller from the return address, and both RTLD_NEXT and RTLD_DEFAULT depend on who that
 * is. So every call that is not ours has to reach it by a jump, which C cannot promise. */
__asm__(".text\n"
        ".globl dlsym\n"
        ".type dlsym, @function\n"
        "dlsym:\n"
        "    .cfi_startproc\n"
        "    endbr64\n"
        "    sub $24, %rsp\n"
        "    .cfi_adjust_cfa_offset 24\n"
        "    mov %rdi, (%rsp)\n"
        "    mov %rsi, 8(%rsp)\n"
        "    call hook_for_dlsym\n"
        "    mov %rax, 16(%rsp)\n"
        "    call libc_dlsym\n"
        "    mov (%rsp), %rdi\n"
        "    mov 8(%rsp), %rsi\n"
        "    mov 16(%rsp), %rdx\n"
        "    add $24, %rsp\n"
        "    .cfi_adjust_cfa_offset -24\n"
        "    test %rdx, %rdx\n"
        "    jnz hooked_dlsym\n"
        "    jmp *%rax\n"
        "    .cfi_endproc\n"
        ".size dlsym, . - dlsym\n");

/* The CUDA runtime looks its functions up before it starts the driver. */
static bool assignment_borrows(void)
{
    const struct assignment *shown = assignment_to_show();
    return shown && shown->max_sms;
}

static CUresult unknown_version(void)
{
    stop("the program called a version of a CUDA context, memory or graph function that this library does not know");
}

EXPORT CUresult cuGetProcAddress_v2(const char *, void **, int, uint64_t, int *);

/* A name means different functions in different CUDA versions. The driver says which one was handed out:
 * asked for a hook's own version, it gives the same address. */
static void *wrapper_for(const char *name, void *address)
{
    void *answer = address;
    for (const struct hook *hook = __start_hooks; hook < __stop_hooks; hook++) {
        if (strcmp(hook->name, name) != 0)
            continue;
        void *original = NULL;
        int status;
        uint64_t flags = strstr(hook->symbol, "_pt") ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
                                                     : CU_GET_PROC_ADDRESS_LEGACY_STREAM;
        DRIVER(cuGetProcAddress_v2)(name, &original, hook->version, flags, &status);
        if (original == address)
            return hook->wrapper;
        if (hook->vital == EVERYONE || (hook->vital == BORROWERS && assignment_borrows()))
            answer = (void *)unknown_version;
    }
    return answer;
}

HOOK(cuGetProcAddress, cuGetProcAddress, 11030, const char *name, void **address, int version, uint64_t flags)
{
    CUresult result = DRIVER(cuGetProcAddress)(name, address, version, flags);
    if (result == CUDA_SUCCESS && *address)
        *address = wrapper_for(name, *address);
    return result;
}

HOOK(cuGetProcAddress_v2, cuGetProcAddress, 12000, const char *name, void **address, int version, uint64_t flags,
     int *status)
{
    CUresult result = DRIVER(cuGetProcAddress_v2)(name, address, version, flags, status);
    if (result == CUDA_SUCCESS && *address)
        *address = wrapper_for(name, *address);
    return result;
}
