/* Large outputs come from a capped pool, through NumPy's memory handler interface: they are aligned
 * to cache lines, backed by huge pages where the system offers them, and reused once freed, which
 * spares the page faults that otherwise cost more than most kernels. The arrays own their data as
 * any other does. The GIL guards the pool. */
#include "module.h"

#include <sys/mman.h>

#define POOLED_FROM ((size_t)32 << 10) /* below this, swapping handlers costs more than it gains */
#define HUGE_PAGE ((size_t)2 << 20)
#define MAX_HELD 256 /* a decoder has two results for each layer */
#define OUTGROWN_BY 16 /* a block is outgrown by a size that exceeds it by up to one part in this many */
#define IDLE_ALLOCATIONS 32
#define IDLE_NS 50000000
#define MAX_PATIENCE_NS 10000000000
#define FAULT_BYTES_PER_NS 8

typedef struct {
    _Alignas(64) size_t capacity;
    bool mapped, grown; /* a grown block has room for its array's successors */
    int64_t freed_at_count, freed_at_ns;
} Block; /* the data follows */

static Block *held[MAX_HELD]; /* oldest first */
static bool for_one_call; /* the block that is being asked for comes back when the call ends */
static int held_count;
static int64_t allocation_count;
static size_t held_bytes, pool_capacity;
static PyObject *handler_capsule;
/* The largest block that was given back for lying idle, and how much longer than usual blocks may now do so. */
static struct {
    size_t capacity;
    int64_t freed_at_ns, patience_ns;
} idle;

static void release(Block *block) {
    if (block->mapped)
        munmap(block, sizeof(Block) + block->capacity);
    else
        free(block);
}

static Block *take(int index) {
    Block *block = held[index];
    memmove(&held[index], &held[index + 1], (--held_count - index) * sizeof(Block *));
    held_bytes -= block->capacity;
    return block;
}

static void shrink_to(size_t bytes, int count) {
    while (held_bytes > bytes || held_count > count) release(take(0));
}

static Block *obtain(size_t size, size_t spare) {
    size_t total = sizeof(Block) + size + spare;
    bool mapped = total >= 2 * HUGE_PAGE;
    void *memory;
    if (mapped) {
        total = (total + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE; /* so the system aligns it to a huge page */
        memory = mmap(NULL, total, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
        madvise(memory, sizeof(Block) + size + spare, MADV_HUGEPAGE);
#endif
    } else if (posix_memalign(&memory, _Alignof(Block), total)) {
        return NULL;
    }
    Block *block = memory;
    block->capacity = total - sizeof(Block);
    block->mapped = mapped, block->grown = spare;
    return block;
}

/* Whether a size is wanted again after its block was given back, as a prompt's is after many tokens. If so, blocks
 * are kept for longer from now on. */
static bool was_given_back_early(size_t size) {
    if (size < idle.capacity / 2 || size / 2 > idle.capacity) return false;
    int64_t wait = 2 * (now_ns() - idle.freed_at_ns);
    idle.capacity = 0;
    if (wait > MAX_PATIENCE_NS) return false;
    idle.patience_ns = Py_MAX(idle.patience_ns, wait);
    return true;
}

/* A decoder's results are a little longer at each call, so none would fit the blocks of the call before. A block
 * that has just been outgrown is therefore replaced by one with room to spare, whose pages cost nothing until used. */
static void *pool_malloc(void *context, size_t size) {
    int outgrown = -1;
    /* The newest block is tried first, because it is the likeliest to be in cache. */
    for (int i = held_count - 1; i >= 0; i--) {
        size_t capacity = held[i]->capacity;
        size_t slack = (held[i]->mapped ? HUGE_PAGE : 0) + (for_one_call ? 3 * size : held[i]->grown ? size : size / 8);
        if (capacity >= size && capacity - size <= slack) return take(i) + 1;
        if (capacity < size && size - capacity <= size / OUTGROWN_BY) outgrown = i;
    }
    if (outgrown >= 0) release(take(outgrown));
    bool grown = (was_given_back_early(size) || outgrown >= 0) && size + size / 2 <= pool_capacity / 2;
    Block *block = obtain(size, grown ? size / 2 : 0);
    if (!block) {
        shrink_to(0, 0);
        block = obtain(size, 0);
    }
    return block ? block + 1 : NULL;
}

static void pool_free(void *context, void *data, size_t size) {
    if (!data) return;
    Block *block = (Block *)data - 1;
    if (block->capacity > pool_capacity) {
        release(block);
        return;
    }
    shrink_to(pool_capacity - block->capacity, MAX_HELD - 1);
    block->freed_at_count = allocation_count, block->freed_at_ns = now_ns();
    held[held_count++] = block;
    held_bytes += block->capacity;
}

static void *pool_calloc(void *context, size_t count, size_t size) {
    void *data = pool_malloc(context, count * size);
    return data ? memset(data, 0, count * size) : NULL;
}

static void *pool_realloc(void *context, void *data, size_t size) {
    void *moved = pool_malloc(context, size);
    if (moved && data) {
        size_t capacity = ((Block *)data - 1)->capacity;
        memcpy(moved, data, capacity < size ? capacity : size);
        pool_free(context, data, capacity);
    }
    return moved;
}

static PyDataMem_Handler handler = {
    "kernelwise", 1, {NULL, pool_malloc, pool_calloc, pool_realloc, pool_free}};

/* A block goes back to the system once it has lain unused for longer than faulting it in again would
 * take. So one huge request does not keep its memory while small ones follow. */
static void release_idle_blocks(void) {
    int64_t now = now_ns();
    for (int i = held_count - 1; i >= 0; i--) {
        Block *block = held[i];
        bool passed_over = allocation_count - block->freed_at_count >= IDLE_ALLOCATIONS;
        int64_t allowed = IDLE_NS + idle.patience_ns + (int64_t)(block->capacity / FAULT_BYTES_PER_NS);
        if (!passed_over || now - block->freed_at_ns <= allowed) continue;
        if (block->capacity >= idle.capacity || now - idle.freed_at_ns > MAX_PATIENCE_NS)
            idle.capacity = block->capacity, idle.freed_at_ns = block->freed_at_ns;
        idle.patience_ns /= 2; /* the wait was in vain */
        release(take(i));
    }
}

static PyObject *new_array(PyArray_Descr *dtype, int rank, const npy_intp *shape) {
    Py_INCREF(dtype);
    return PyArray_NewFromDescr(&PyArray_Type, dtype, rank, shape, shape + rank, NULL, 0, NULL);
}

PyObject *outputs_allocate(PyArray_Descr *dtype, int rank, const npy_intp *shape, bool temporary) {
    size_t bytes = PyDataType_ELSIZE(dtype);
    for (int axis = 0; axis < rank; axis++) bytes *= shape[axis]; /* NumPy reports an overflow */
    if (++allocation_count % (bytes < POOLED_FROM ? 256 : 4) == 0 && held_count) release_idle_blocks();
    if (bytes < POOLED_FROM) return new_array(dtype, rank, shape);
    PyObject *previous = PyDataMem_SetHandler(handler_capsule);
    if (!previous) return NULL;
    for_one_call = temporary;
    PyObject *array = new_array(dtype, rank, shape);
    for_one_call = false;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyDataMem_SetHandler(previous));
    Py_DECREF(previous);
    PyErr_Restore(type, value, traceback);
    return array;
}

PyObject *outputs_set_capacity(PyObject *module, PyObject *bytes) {
    size_t capacity = PyLong_AsSize_t(bytes);
    if (PyErr_Occurred()) return NULL;
    pool_capacity = capacity;
    idle.capacity = idle.patience_ns = 0;
    shrink_to(capacity, MAX_HELD);
    Py_RETURN_NONE;
}

PyObject *outputs_held(PyObject *module, PyObject *unused) { return PyLong_FromSize_t(held_bytes); }

int outputs_init(void) {
    handler_capsule = PyCapsule_New(&handler, "mem_handler", NULL);
    return handler_capsule ? 0 : -1;
}
