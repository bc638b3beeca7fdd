/* Lets a borrower's CUDA graphs run in any place.
 *
 * A graph runs in the context in which it was captured, whatever stream launches it. So a copy is kept of each graph
 * that the program instantiates, and its nodes are set again in a place when it is first launched there.
 */
#include "borrowing.h"

#include <stdlib.h>

#define BUCKETS 1021

struct graph {
    CUgraphExec in[MOST_PLACES]; /* at home, the program's */
    CUgraph copy;
    uint64_t flags;
    unsigned nodes;
    int last_place;
    const struct lane *last_lane;
    struct graph *next;
};

EXPORT CUresult cuGraphInstantiateWithFlags(CUgraphExec *, CUgraph, uint64_t);
EXPORT CUresult cuGraphExecDestroy(CUgraphExec);

static struct graph *buckets[BUCKETS];

static struct graph **link_to(CUgraphExec exec)
{
    struct graph **link = &buckets[(uintptr_t)exec % BUCKETS];
    while (*link && (*link)->in[HOME] != exec)
        link = &(*link)->next;
    return link;
}

static CUresult rebind(CUgraph graph, CUcontext context);

/* A node takes the context that is current when it is set. */
static CUresult rebind_node(CUgraphNode node, CUcontext context)
{
    union {
        CUDA_KERNEL_NODE_PARAMS kernel;
        char other[256];
    } given = {0};
    CUgraph child;
    int type = -1;
    CUresult result = DRIVER(cuGraphNodeGetType)(node, &type);
    switch (type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        result = DRIVER(cuGraphKernelNodeGetParams_v2)(node, &given.kernel);
        given.kernel.context = context;
        return result ?: DRIVER(cuGraphKernelNodeSetParams_v2)(node, &given.kernel);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        return DRIVER(cuGraphMemcpyNodeGetParams)(node, &given) ?: DRIVER(cuGraphMemcpyNodeSetParams)(node, &given);
    case CU_GRAPH_NODE_TYPE_MEMSET:
        return DRIVER(cuGraphMemsetNodeGetParams)(node, &given) ?: DRIVER(cuGraphMemsetNodeSetParams)(node, &given);
    case CU_GRAPH_NODE_TYPE_GRAPH:
        return DRIVER(cuGraphChildGraphNodeGetGraph)(node, &child) ?: rebind(child, context);
    default:
        return result;
    }
}

static CUresult rebind(CUgraph graph, CUcontext context)
{
    size_t count = 0;
    CUresult result = DRIVER(cuGraphGetNodes)(graph, NULL, &count);
    if (result != CUDA_SUCCESS || count == 0)
        return result;
    CUgraphNode *nodes = malloc(count * sizeof *nodes);
    result = nodes ? DRIVER(cuGraphGetNodes)(graph, nodes, &count) : CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t i = 0; i < count && result == CUDA_SUCCESS; i++)
        result = rebind_node(nodes[i], context);
    free(nodes);
    return result;
}

/* What the driver refuses once is not asked again: the program's own handle marks it. */
static void instantiate_in(struct graph *graph, int place)
{
    UNSEEN_BY_CAPTURES;
    CUcontext context = places[place].context;
    CUgraph moved = NULL; /* the copy itself must name no context that may be destroyed */
    DRIVER(cuCtxPushCurrent_v2)(context);
    if (DRIVER(cuGraphClone)(&moved, graph->copy) != CUDA_SUCCESS || rebind(moved, context) != CUDA_SUCCESS ||
        DRIVER(cuGraphInstantiateWithFlags)(&graph->in[place], moved, graph->flags) != CUDA_SUCCESS)
        graph->in[place] = graph->in[HOME];
    if (moved)
        DRIVER(cuGraphDestroy)(moved);
    DRIVER(cuCtxPopCurrent_v2)(&context);
}

CUgraphExec graph_in(CUgraphExec exec, int place, const struct lane *lane)
{
    struct graph *graph = *link_to(exec);
    if (!graph)
        return NULL;
    if (!graph->in[place])
        instantiate_in(graph, place);
    int used = graph->in[place] == exec ? HOME : place;
    /* Launches of one graph never overlap. On one lane, its order sees to that. */
    if (graph->last_lane && graph->last_lane != lane && graph->last_place != used && !capturing_anywhere())
        cuCtxSynchronize_v2(NULL);
    graph->last_lane = lane;
    graph->last_place = used;
    return used == place ? graph->in[place] : NULL;
}

unsigned graph_nodes(CUgraphExec exec)
{
    const struct graph *graph = *link_to(exec);
    return graph ? graph->nodes : 1;
}

static void drop_from(struct graph *graph, int place)
{
    if (graph->in[place] && graph->in[place] != graph->in[HOME])
        DRIVER(cuGraphExecDestroy)(graph->in[place]);
    graph->in[place] = NULL;
}

void graphs_leave(int place)
{
    for (int i = 0; i < BUCKETS; i++)
        for (struct graph *graph = buckets[i]; graph; graph = graph->next)
            drop_from(graph, place);
}

static void drop(struct graph **link)
{
    struct graph *graph = *link;
    for (int place = HOME + 1; place < MOST_PLACES; place++)
        drop_from(graph, place);
    DRIVER(cuGraphDestroy)(graph->copy);
    *link = graph->next;
    free(graph);
}

void graphs_forget(void)
{
    for (int i = 0; i < BUCKETS; i++)
        while (buckets[i])
            drop(&buckets[i]);
}

static void forget(CUgraphExec exec)
{
    if (!borrowing)
        return;
    pthread_mutex_lock(&borrowing_mutex);
    struct graph **link = link_to(exec);
    if (*link)
        drop(link);
    pthread_mutex_unlock(&borrowing_mutex);
}

/* The driver does not copy a graph that allocates memory or has conditions. Those stay at home. */
static CUresult remember(CUresult result, const CUgraphExec *exec, CUgraph source, uint64_t flags)
{
    size_t nodes = 0;
    CUgraph copy;
    if (!borrowing || result != CUDA_SUCCESS)
        return result;
    forget(*exec);
    struct graph *graph = malloc(sizeof *graph);
    if (!graph || flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH || DRIVER(cuGraphClone)(&copy, source)) {
        free(graph);
        return result;
    }
    DRIVER(cuGraphGetNodes)(copy, NULL, &nodes);
    *graph = (struct graph){{*exec}, copy, flags & ~CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD, .nodes = (unsigned)nodes};
    pthread_mutex_lock(&borrowing_mutex);
    *link_to(*exec) = graph;
    pthread_mutex_unlock(&borrowing_mutex);
    return result;
}

WRAPPER(cuGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, 11040, NOBODY, CUgraphExec *exec, CUgraph graph,
        uint64_t flags)
{
    return remember(DRIVER(cuGraphInstantiateWithFlags)(exec, graph, flags), exec, graph, flags);
}

/* The parameters begin with the flags. */
#define WITH_PARAMETERS(symbol)                                                                                       \
    WRAPPER(symbol, cuGraphInstantiateWithParams, 12000, NOBODY, CUgraphExec *exec, CUgraph graph, uint64_t *given) \
    {                                                                                                                 \
        return remember(DRIVER(symbol)(exec, graph, given), exec, graph, given ? *given : 0);                         \
    }

#define WITH_LOG(symbol, version)                                                                                  \
    WRAPPER(symbol, cuGraphInstantiate, version, NOBODY, CUgraphExec *exec, CUgraph graph, void *node, char *log, \
            size_t size)                                                                                           \
    {                                                                                                              \
        return remember(DRIVER(symbol)(exec, graph, node, log, size), exec, graph, 0);                             \
    }

WITH_PARAMETERS(cuGraphInstantiateWithParams)
WITH_PARAMETERS(cuGraphInstantiateWithParams_ptsz)
WITH_LOG(cuGraphInstantiate, 10000)
WITH_LOG(cuGraphInstantiate_v2, 11000)

WRAPPER(cuGraphExecDestroy, cuGraphExecDestroy, 10000, NOBODY, CUgraphExec exec)
{
    forget(exec);
    return DRIVER(cuGraphExecDestroy)(exec);
}

/* A graph that the program changes differs from the copy, and stays at home from then on. A version that is not
 * listed here would leave a stale copy, so a borrower that calls one is stopped. */
#define CHANGING(name, suffix, version)                                                          \
    WRAPPER(name##suffix, name, version, BORROWERS, CUgraphExec exec, void *a1, void *a2, void *a3) \
    {                                                                                            \
        forget(exec);                                                                            \
        return DRIVER(name##suffix)(exec, a1, a2, a3);                                           \
    }

CHANGING(cuGraphExecUpdate, , 10020)
CHANGING(cuGraphExecUpdate, _v2, 12000)
CHANGING(cuGraphExecNodeSetParams, , 12020)
CHANGING(cuGraphExecKernelNodeSetParams, , 10010)
CHANGING(cuGraphExecKernelNodeSetParams, _v2, 12000)
CHANGING(cuGraphExecMemcpyNodeSetParams, , 10020)
CHANGING(cuGraphExecMemsetNodeSetParams, , 10020)
CHANGING(cuGraphExecHostNodeSetParams, , 10020)
CHANGING(cuGraphExecChildGraphNodeSetParams, , 11010)
CHANGING(cuGraphExecEventRecordNodeSetEvent, , 11010)
CHANGING(cuGraphExecEventWaitNodeSetEvent, , 11010)
CHANGING(cuGraphExecExternalSemaphoresSignalNodeSetParams, , 11020)
CHANGING(cuGraphExecExternalSemaphoresWaitNodeSetParams, , 11020)
CHANGING(cuGraphExecBatchMemOpNodeSetParams, , 11070)
CHANGING(cuGraphNodeSetEnabled, , 11060)
