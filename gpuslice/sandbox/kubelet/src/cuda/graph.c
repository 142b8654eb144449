/* Stream capture and graphs. What is captured takes neither time nor memory until the graph is launched. */
#include "cuda.h"

enum { GLOBAL, THREAD_LOCAL, RELAXED };
enum { NOT_CAPTURING, ACTIVE, INVALIDATED };
enum { AUTO_FREE = 1 };

typedef struct {
    Allocation *allocated, *freed;
} Node;

/* An instantiated graph is a copy. */
struct Graph {
    u64 duration, flags;
    unsigned nodes;
    Node *node;
};

typedef struct {
    u64 flags;
    Stream *upload;
    void *failed_node;
    int result;
} Instantiation;

Stream *capturing;
static _Thread_local int thread_mode;

int capture(Stream *stream, u64 duration, Allocation *allocated, Allocation *freed) {
    Graph *g = stream->capture;
    TRY(stream->invalidated ? STREAM_CAPTURE_INVALIDATED : OK);
    g->duration += duration;
    if (!allocated && !freed) return OK;
    g->node = realloc(g->node, (g->nodes + 1) * sizeof *g->node);
    g->node[g->nodes++] = (Node){allocated, freed};
    return OK;
}

int forbid_in_capture(void) {
    for (Stream *s = capturing; s && thread_mode != RELAXED; s = s->next_capturing) {
        bool own = pthread_equal(s->capturer, pthread_self());
        if (own ? s->capture_mode != RELAXED : s->capture_mode == GLOBAL && thread_mode == GLOBAL)
            return s->invalidated = true, STREAM_CAPTURE_UNSUPPORTED;
    }
    return OK;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    TRY(mode && *mode >= GLOBAL && *mode <= RELAXED ? OK : INVALID_VALUE);
    int earlier = thread_mode;
    thread_mode = *mode;
    *mode = earlier;
    return OK;
}

int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    STREAM(stream);
    LOCKED;
    TRY(stream == &stream->context->legacy ? STREAM_CAPTURE_UNSUPPORTED : stream->capture ? ILLEGAL_STATE : OK);
    stream->capture = calloc(1, sizeof(Graph));
    stream->capture_mode = mode;
    stream->capturer = pthread_self();
    stream->next_capturing = capturing;
    capturing = stream;
    return OK;
}

int cuGraphDestroy(Graph *graph) {
    DRIVER;
    TRY(graph ? OK : INVALID_VALUE);
    free(graph->node);
    free(graph);
    return OK;
}
ALIAS(cuGraphExecDestroy, cuGraphDestroy);

int cuStreamEndCapture(Stream *stream, Graph **graph) {
    STREAM(stream);
    LOCKED;
    TRY(!graph ? INVALID_VALUE : !stream->capture ? ILLEGAL_STATE : OK);
    Stream **link = &capturing;
    while (*link != stream) link = &(*link)->next_capturing;
    *link = stream->next_capturing;
    if (stream->invalidated) cuGraphDestroy(stream->capture);
    *graph = stream->invalidated ? NULL : stream->capture;
    stream->capture = NULL;
    stream->invalidated = false;
    return *graph ? OK : STREAM_CAPTURE_INVALIDATED;
}

int cuStreamIsCapturing(Stream *stream, int *status) {
    STREAM(stream);
    TRY(status ? OK : INVALID_VALUE);
    *status = !stream->capture ? NOT_CAPTURING : stream->invalidated ? INVALIDATED : ACTIVE;
    return OK;
}

int cuGraphInstantiateWithFlags(Graph **instance, Graph *graph, u64 flags) {
    CONTEXT;
    TRY(instance && graph ? OK : INVALID_VALUE);
    *instance = malloc(sizeof *graph);
    **instance = (Graph){graph->duration, flags, graph->nodes, calloc(graph->nodes + 1, sizeof(Node))};
    for (unsigned i = 0; i < graph->nodes; i++) (*instance)->node[i] = graph->node[i];
    return OK;
}

int cuGraphInstantiate_v2(Graph **instance, Graph *graph, void **failed_node, char *log, size_t size) {
    return cuGraphInstantiateWithFlags(instance, graph, 0);
}
ALIAS(cuGraphInstantiate, cuGraphInstantiate_v2);

int cuGraphInstantiateWithParams(Graph **instance, Graph *graph, Instantiation *how) {
    TRY(how ? cuGraphInstantiateWithFlags(instance, graph, how->flags) : INVALID_VALUE);
    return how->result = OK;
}
ALIAS(cuGraphInstantiateWithParams_ptsz, cuGraphInstantiateWithParams);

int cuGraphLaunch(Graph *graph, Stream *stream) {
    STREAM(stream);
    TRY(graph ? OK : INVALID_VALUE);
    if (!graph->duration && !graph->nodes) return OK;
    LOCKED;
    if (stream->capture)
        return graph->nodes ? STREAM_CAPTURE_UNSUPPORTED : capture(stream, graph->duration, NULL, NULL);
    for (Node *n = graph->node; n < graph->node + graph->nodes; n++) {
        if (n->allocated && n->allocated->taken && graph->flags & AUTO_FREE) return_to_pool(n->allocated, stream);
        if (n->allocated) TRY(n->allocated->taken ? INVALID_VALUE : take_from_pool(n->allocated, stream));
        if (n->freed && n->freed->taken) return_to_pool(n->freed, stream);
    }
    return submit(stream, graph->duration);
}

int cuStreamBeginCapture_v2_ptsz(Stream *stream, int mode) { return cuStreamBeginCapture_v2(PER_THREAD(stream), mode); }
int cuStreamEndCapture_ptsz(Stream *stream, Graph **graph) { return cuStreamEndCapture(PER_THREAD(stream), graph); }
int cuStreamIsCapturing_ptsz(Stream *stream, int *status) { return cuStreamIsCapturing(PER_THREAD(stream), status); }
int cuGraphLaunch_ptsz(Graph *graph, Stream *stream) { return cuGraphLaunch(graph, PER_THREAD(stream)); }
