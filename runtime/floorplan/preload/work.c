/* Every driver function that takes a stream or uses a default one, wrapped for ordering.c and lanes.c.
 *
 * All their arguments are integers or pointers, and the longest takes eleven. On x86-64 a caller may pass more than
 * the callee reads, so one signature serves them all. That is why this file sees none of their declarations.
 */
#define WITHOUT_PROTOTYPES
#include "floorplan.h"

#define PARAMETERS \
    void *a0, void *a1, void *a2, void *a3, void *a4, void *a5, void *a6, void *a7, void *a8, void *a9, void *a10
#define ARGUMENTS a0, a1, a2, a3, a4, a5, a6, a7, a8, a9, a10

#define PER_THREAD ((void *)CU_STREAM_PER_THREAD)
#define WITH_STREAM(symbol, name, version, stream, fallback, call) \
    WRAPPER(symbol, name, version, NOBODY, PARAMETERS)              \
    {                                                              \
        stream = real_stream(stream ?: fallback);                  \
        return call;                                               \
    }

/* Each function has a twin, from CUDA 7 on, for which the default stream is the thread's own. */
#define USING(name, suffix, version, stream, work)                                                                  \
    WITH_STREAM(name##suffix, name, version, stream, NULL, IN_ORDER(stream, work, DRIVER(name##suffix)(ARGUMENTS))) \
    WITH_STREAM(name##suffix##_ptsz, name, version < 7000 ? 7000 : version, stream, PER_THREAD,                     \
                IN_ORDER(stream, work, DRIVER(name##suffix##_ptsz)(ARGUMENTS)))
#define QUEUED(name, suffix, version, stream) USING(name, suffix, version, stream, COPIES)
#define ORDERING(name, suffix, version, stream) USING(name, suffix, version, stream, MARKS_ORDER)

/* It names a stream, and puts no work on it. */
#define NAMING(name, suffix, version, stream)                                                   \
    WITH_STREAM(name##suffix, name, version, stream, NULL, DRIVER(name##suffix)(ARGUMENTS))     \
    WITH_STREAM(name##suffix##_ptsz, name, version < 7000 ? 7000 : version, stream, PER_THREAD, \
                DRIVER(name##suffix##_ptsz)(ARGUMENTS))

/* The twin takes no stream that could be replaced. The legacy stream is ordered with the thread's, and serves. */
#define BLOCKING(name, suffix, version)                                                                   \
    WRAPPER(name##suffix, name, version, NOBODY, PARAMETERS)                                               \
    {                                                                                                     \
        CUstream legacy = NULL;                                                                           \
        return IN_ORDER(legacy, AT_HOME, DRIVER(name##suffix)(ARGUMENTS));                                \
    }                                                                                                     \
    WRAPPER(name##suffix##_ptds, name, 7000, NOBODY, PARAMETERS)                                           \
    {                                                                                                     \
        return (thread_stream() == PER_THREAD ? DRIVER(name##suffix##_ptds) : name##suffix)(ARGUMENTS);   \
    }

/* Older than the per-thread stream, so it has no twin. */
#define OLD(name, version, stream)                                                                    \
    WRAPPER(name, name, version, NOBODY, PARAMETERS)                                                   \
    {                                                                                                 \
        CUstream named = (stream);                                                                    \
        return IN_ORDER(named, AT_HOME, DRIVER(name)(ARGUMENTS));                                     \
    }

#define LAUNCH(symbol, fallback)                                                                               \
    WRAPPER(symbol, cuLaunchKernelEx, 11060, NOBODY, const CUlaunchConfig *given, void *a1, void *a2, void *a3) \
    {                                                                                                          \
        if (!given)                                                                                            \
            return CUDA_ERROR_INVALID_VALUE;                                                                   \
        CUlaunchConfig config = *given;                                                                        \
        config.stream = real_stream(config.stream ?: fallback);                                                \
        return IN_ORDER(config.stream, LAUNCHES, DRIVER(symbol)(&config, a1, a2, a3));                         \
    }

#define GRAPH(symbol, fallback)                                                           \
    WRAPPER(symbol, cuGraphLaunch, 10000, NOBODY, CUgraphExec graph, CUstream stream)      \
    {                                                                                     \
        struct turn turn = {.graph = graph};                                              \
        stream = real_stream(stream ?: fallback);                                         \
        return IN_TURN(turn, stream, LAUNCHES, DRIVER(symbol)(turn.graph, stream));       \
    }

LAUNCH(cuLaunchKernelEx, NULL)
LAUNCH(cuLaunchKernelEx_ptsz, PER_THREAD)
GRAPH(cuGraphLaunch, NULL)
GRAPH(cuGraphLaunch_ptsz, PER_THREAD)
USING(cuLaunchKernel, , 4000, a8, LAUNCHES)
USING(cuLaunchCooperativeKernel, , 9000, a8, LAUNCHES)
USING(cuStreamWaitEvent, , 3020, a0, FOLLOWS)
USING(cuStreamQuery, , 2000, a0, WAITS)
USING(cuStreamSynchronize, , 2000, a0, WAITS)
USING(cuGraphUpload, , 11010, a1, AT_HOME)
ORDERING(cuLaunchHostFunc, , 10000, a0)
ORDERING(cuMemFreeAsync, , 11020, a1)
ORDERING(cuEventRecord, , 2000, a1)
ORDERING(cuEventRecordWithFlags, , 11010, a1)
ORDERING(cuStreamAddCallback, , 5000, a0)
ORDERING(cuStreamAttachMemAsync, , 6000, a0)
ORDERING(cuStreamWaitValue32, _v2, 11070, a0)
ORDERING(cuStreamWaitValue64, _v2, 11070, a0)
ORDERING(cuStreamWriteValue32, _v2, 11070, a0)
ORDERING(cuStreamWriteValue64, _v2, 11070, a0)
ORDERING(cuStreamBatchMemOp, _v2, 11070, a0)
ORDERING(cuSignalExternalSemaphoresAsync, , 10000, a3)
ORDERING(cuWaitExternalSemaphoresAsync, , 10000, a3)
ORDERING(cuStreamWaitValue32, , 8000, a0)
ORDERING(cuStreamWaitValue64, , 9000, a0)
ORDERING(cuStreamWriteValue32, , 8000, a0)
ORDERING(cuStreamWriteValue64, , 9000, a0)
ORDERING(cuStreamBatchMemOp, , 8000, a0)
QUEUED(cuMemcpyAsync, , 4000, a3)
QUEUED(cuMemcpyPeerAsync, , 4000, a5)
QUEUED(cuMemcpy3DPeerAsync, , 4000, a1)
QUEUED(cuMemcpyHtoDAsync, _v2, 3020, a3)
QUEUED(cuMemcpyDtoHAsync, _v2, 3020, a3)
QUEUED(cuMemcpyDtoDAsync, _v2, 3020, a3)
QUEUED(cuMemcpyHtoAAsync, _v2, 3020, a4)
QUEUED(cuMemcpyAtoHAsync, _v2, 3020, a4)
QUEUED(cuMemcpy2DAsync, _v2, 3020, a1)
QUEUED(cuMemcpy3DAsync, _v2, 3020, a1)
QUEUED(cuMemcpyBatchAsync, , 12080, a8)
QUEUED(cuMemcpyBatchAsync, _v2, 13000, a7)
QUEUED(cuMemcpy3DBatchAsync, , 12080, a4)
QUEUED(cuMemcpy3DBatchAsync, _v2, 13000, a3)
QUEUED(cuMemsetD8Async, , 3020, a3)
QUEUED(cuMemsetD16Async, , 3020, a3)
QUEUED(cuMemsetD32Async, , 3020, a3)
QUEUED(cuMemsetD2D8Async, , 3020, a5)
QUEUED(cuMemsetD2D16Async, , 3020, a5)
QUEUED(cuMemsetD2D32Async, , 3020, a5)
QUEUED(cuMemPrefetchAsync, , 8000, a3)
QUEUED(cuMemPrefetchAsync, _v2, 12020, a4)
QUEUED(cuMemPrefetchBatchAsync, , 13000, a7)
QUEUED(cuMemDiscardBatchAsync, , 13000, a4)
QUEUED(cuMemDiscardAndPrefetchBatchAsync, , 13000, a7)
QUEUED(cuMemBatchDecompressAsync, , 12060, a4)
QUEUED(cuMemMapArrayAsync, , 11010, a2)
QUEUED(cuGraphicsMapResources, , 3000, a2)
QUEUED(cuGraphicsUnmapResources, , 3000, a2)

OLD(cuLaunch, 2000, NULL)
OLD(cuLaunchGrid, 2000, NULL)
OLD(cuLaunchGridAsync, 2000, a3 = real_stream(a3))
OLD(cuLaunchCooperativeKernelMultiDevice, 9000, a0 ? ((CUDA_LAUNCH_PARAMS *)a0)->stream : NULL)

/* A borrower's graphs are captured at home, so that they outlive every other place. */
static CUresult begin_capture(CUresult (*begin)(PARAMETERS), PARAMETERS)
{
    struct turn turn = {0};
    count_captures(1);
    if (borrowing)
        lane_enter(&turn, a0, AT_HOME);
    CUresult result = begin(ARGUMENTS);
    if (turn.lane)
        lane_leave(&turn);
    if (result != CUDA_SUCCESS)
        count_captures(-1);
    return result;
}

EXPORT CUresult cuStreamIsCapturing(PARAMETERS);

static bool in_capture(void *stream)
{
    int status = 0;
    DRIVER(cuStreamIsCapturing)(stream, &status, 0, 0, 0, 0, 0, 0, 0, 0, 0);
    return status;
}

/* Some errors end the capture, and some do not. */
static CUresult end_capture(CUresult (*end)(PARAMETERS), PARAMETERS)
{
    bool was_open = in_capture(a0);
    CUresult result = end(ARGUMENTS);
    if (was_open && !in_capture(a0))
        count_captures(-1);
    return result;
}

#define CAPTURE(name, suffix, version, through)                                                   \
    WITH_STREAM(name##suffix, name, version, a0, NULL, through(DRIVER(name##suffix), ARGUMENTS))  \
    WITH_STREAM(name##suffix##_ptsz, name, version, a0, PER_THREAD, through(DRIVER(name##suffix##_ptsz), ARGUMENTS))

CAPTURE(cuStreamBeginCapture, , 10000, begin_capture)
CAPTURE(cuStreamBeginCapture, _v2, 10010, begin_capture)
CAPTURE(cuStreamBeginCaptureToGraph, , 12030, begin_capture)
CAPTURE(cuStreamEndCapture, , 10000, end_capture)
NAMING(cuStreamIsCapturing, , 10000, a0)
NAMING(cuStreamGetCaptureInfo, , 10010, a0)
NAMING(cuStreamGetCaptureInfo, _v2, 11030, a0)
NAMING(cuStreamGetCaptureInfo, _v3, 12030, a0)
NAMING(cuStreamUpdateCaptureDependencies, , 11030, a0)
NAMING(cuStreamUpdateCaptureDependencies, _v2, 12030, a0)
NAMING(cuStreamGetAttribute, , 11000, a0)
NAMING(cuStreamSetAttribute, , 11000, a0)
NAMING(cuStreamGetCtx, , 9020, a0)
NAMING(cuStreamGetCtx, _v2, 12050, a0)
NAMING(cuStreamGetDevice, , 12080, a0)
NAMING(cuStreamGetFlags, , 5050, a0)
NAMING(cuStreamGetId, , 12000, a0)
NAMING(cuStreamGetPriority, , 5050, a0)
WITH_STREAM(cuStreamGetGreenCtx, cuStreamGetGreenCtx, 12040, a0, NULL, DRIVER(cuStreamGetGreenCtx)(ARGUMENTS))
WITH_STREAM(cuStreamCopyAttributes, cuStreamCopyAttributes, 11000, a0, NULL,
            (a1 = real_stream(a1), DRIVER(cuStreamCopyAttributes)(ARGUMENTS)))
WITH_STREAM(cuStreamCopyAttributes_ptsz, cuStreamCopyAttributes, 11000, a0, PER_THREAD,
            (a1 = real_stream(a1 ?: PER_THREAD), DRIVER(cuStreamCopyAttributes_ptsz)(ARGUMENTS)))

BLOCKING(cuMemcpy, , 4000)
BLOCKING(cuMemcpyPeer, , 4000)
BLOCKING(cuMemcpy3DPeer, , 4000)
BLOCKING(cuMemcpyHtoD, _v2, 3020)
BLOCKING(cuMemcpyDtoH, _v2, 3020)
BLOCKING(cuMemcpyDtoD, _v2, 3020)
BLOCKING(cuMemcpyDtoA, _v2, 3020)
BLOCKING(cuMemcpyAtoD, _v2, 3020)
BLOCKING(cuMemcpyHtoA, _v2, 3020)
BLOCKING(cuMemcpyAtoH, _v2, 3020)
BLOCKING(cuMemcpyAtoA, _v2, 3020)
BLOCKING(cuMemcpy2D, _v2, 3020)
BLOCKING(cuMemcpy2DUnaligned, _v2, 3020)
BLOCKING(cuMemcpy3D, _v2, 3020)
BLOCKING(cuMemsetD8, _v2, 3020)
BLOCKING(cuMemsetD16, _v2, 3020)
BLOCKING(cuMemsetD32, _v2, 3020)
BLOCKING(cuMemsetD2D8, _v2, 3020)
BLOCKING(cuMemsetD2D16, _v2, 3020)
BLOCKING(cuMemsetD2D32, _v2, 3020)
