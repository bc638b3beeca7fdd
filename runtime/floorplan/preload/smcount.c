/* Tells the process its true number of SMs, and keeps cuBLAS right in spite of that.
 *
 * cuBLAS 13.1 on Hopper works out the chip's GPCs from the SM count and from how many clusters of each size fit.
 * For most counts other than a whole chip's, the kernels that it then picks for clusters of 4 or 8 leave parts of
 * the product unwritten. Told that no cluster above 2 fits, as in a partition of pairs, it is right at every count.
 * Other callers get the driver's own answer, and keep their large clusters.
 *
 * A borrower's SMs change, and a kernel whose blocks wait for each other hangs on fewer than it was sized for. So
 * it is told the fewest that it will ever have. cuBLAS alone is told the most: its kernels do not wait like that,
 * and they use no more SMs than it was told of.
 */
#include "floorplan.h"

#include <dlfcn.h>
#include <string.h>

static bool called_by_cublas(void *caller)
{
    Dl_info from;
    return dladdr(caller, &from) && from.dli_fname && strstr(from.dli_fname, "libcublas");
}

HOOK(cuDeviceGetAttribute, cuDeviceGetAttribute, 2000, int *value, int attribute, CUdevice device)
{
    CUresult result = DRIVER(cuDeviceGetAttribute)(value, attribute, device);
    if (result == CUDA_SUCCESS && attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT &&
        assignment()->split != SPLIT_WHOLE)
        *value = (int)(borrowing && called_by_cublas(__builtin_return_address(0)) ? assignment()->max_sms
                                                                                  : assignment()->sm_count);
    return result;
}

static unsigned cluster_size(const CUlaunchConfig *config)
{
    for (unsigned i = 0; i < config->attribute_count; i++) {
        const unsigned *blocks = config->attributes[i].value.cluster;
        if (config->attributes[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            return blocks[0] * blocks[1] * blocks[2];
    }
    return 1;
}

/* The kernel's name gives away a statically linked cuBLAS, and the file's name one that renames its kernel. */
static bool is_cublas(CUfunction function, void *caller)
{
    const char *name = "";
    if (DRIVER(cuFuncGetName)(&name, function) != CUDA_SUCCESS)
        DRIVER(cuKernelGetName)(&name, function);
    return strstr(name, "cublas") || strstr(name, "nopClusterDiscovery") || called_by_cublas(caller);
}

HOOK(cuOccupancyMaxActiveClusters, cuOccupancyMaxActiveClusters, 11070, int *count, CUfunction function,
     const CUlaunchConfig *config)
{
    CUresult result = DRIVER(cuOccupancyMaxActiveClusters)(count, function, config);
    if (result == CUDA_SUCCESS && assignment()->split != SPLIT_WHOLE && cluster_size(config) > 2 &&
        is_cublas(function, __builtin_return_address(0)))
        *count = 0;
    return result;
}
