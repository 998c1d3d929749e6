/* Large outputs come from a capped pool, through NumPy's memory handler interface: they are aligned
 * to cache lines, backed by huge pages where the system offers them, and reused once freed, which
 * spares the page faults that otherwise cost more than most kernels. The arrays own their data as
 * any other does. The GIL guards the pool. */
#include "module.h"

#include <sys/mman.h>

#define POOLED_FROM ((size_t)32 << 10) /* below this, swapping handlers costs more than it gains */
#define HUGE_PAGE ((size_t)2 << 20)
#define MAX_HELD 64

typedef struct {
    _Alignas(64) size_t capacity;
    bool mapped;
} Block; /* the data follows */

static Block *held[MAX_HELD]; /* oldest first */
static int held_count;
static size_t held_bytes, pool_capacity;
static PyObject *handler_capsule;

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

static Block *obtain(size_t size) {
    size_t total = sizeof(Block) + size;
    bool mapped = total >= 2 * HUGE_PAGE;
    void *memory;
    if (mapped) {
        total = (total + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE; /* so the system aligns it to a huge page */
        memory = mmap(NULL, total, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
        madvise(memory, sizeof(Block) + size, MADV_HUGEPAGE);
#endif
    } else if (posix_memalign(&memory, _Alignof(Block), total)) {
        return NULL;
    }
    Block *block = memory;
    block->capacity = total - sizeof(Block);
    block->mapped = mapped;
    return block;
}

static void *pool_malloc(void *context, size_t size) {
    /* The newest block is tried first, because it is the likeliest to be in cache. */
    for (int i = held_count - 1; i >= 0; i--) {
        size_t slack = held[i]->mapped ? HUGE_PAGE + size / 8 : size / 8;
        if (held[i]->capacity >= size && held[i]->capacity - size <= slack) return take(i) + 1;
    }
    Block *block = obtain(size);
    if (!block) {
        shrink_to(0, 0);
        block = obtain(size);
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

static PyObject *new_array(const ArraySpec *spec) {
    Py_INCREF(spec->dtype);
    return PyArray_NewFromDescr(&PyArray_Type, spec->dtype, spec->rank, spec->shape, spec->strides, NULL, 0,
                                NULL);
}

PyObject *outputs_allocate(const ArraySpec *spec) {
    if ((size_t)spec->bytes < POOLED_FROM) return new_array(spec);
    PyObject *previous = PyDataMem_SetHandler(handler_capsule);
    if (!previous) return NULL;
    PyObject *array = new_array(spec);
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
    shrink_to(capacity, MAX_HELD);
    Py_RETURN_NONE;
}

PyObject *outputs_held(PyObject *module, PyObject *unused) { return PyLong_FromSize_t(held_bytes); }

int outputs_init(void) {
    handler_capsule = PyCapsule_New(&handler, "mem_handler", NULL);
    return handler_capsule ? 0 : -1;
}
