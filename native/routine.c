/* Runs a routine: Python statements that were compiled to one function, loops and branches included. The function
 * gets its inputs as words, and calls back here to allocate, to launch a kernel, and to hand values to Python.
 * runtime/routine.py documents the services, and how values are laid out in words. */
#include "module.h"

#define NS_PER_THREAD 4000 /* Each thread must get this much work to be worth its invitation. */
#define LONGEST_CHUNK_NS 2000000
#define PAUSE_EVERY_NS 12000000
#define CHUNKS_PER_THREAD 4
#define FEW_BLOCKS 16
#define SMALL_BLOCK 65536

enum { NUMPY_SCALAR, PYTHON_NUMBER, UNBOUND };

typedef struct {
    PyObject *reads, *kernels, *hand_overs, *compile;
    Py_ssize_t threads;
    PyObject *inputs, *blocks, *result; /* a block is an array of bytes, which later arrays may use again */
    Interpreter interpreter;
    int64_t paused_at_ns;
} Run;

static bool contains(PyObject *array, int64_t address) {
    char *low, *high;
    array_span((PyArrayObject *)array, &low, &high);
    return (char *)address >= low && (char *)address < high;
}

static bool is_live(PyObject *block, const int64_t *live, int64_t count) {
    uint64_t start = (uint64_t)PyArray_BYTES((PyArrayObject *)block), size = PyArray_DIM((PyArrayObject *)block, 0);
    while (count-- > 0)
        if (live[count] - start < size) return true;
    return false;
}

/* `live` has an address in each block that the routine still needs. Python may have views of others. */
static int64_t allocate(Run *run, int64_t bytes, const int64_t *live, int64_t count) {
    /* No other thread can reach the list, or a block that only it refers to, so this needs no GIL. */
    for (Py_ssize_t i = PyList_GET_SIZE(run->blocks); i-- > 0;) {
        PyObject *block = PyList_GET_ITEM(run->blocks, i);
        int64_t size = PyArray_DIM((PyArrayObject *)block, 0);
        bool fits = size > bytes && size <= 2 * bytes + 256 && Py_REFCNT(block) == 1;
        if (fits && !is_live(block, live, count)) return (int64_t)PyArray_BYTES((PyArrayObject *)block);
    }
    enter_python(&run->interpreter);
    for (Py_ssize_t i = PyList_GET_SIZE(run->blocks); i-- > 0;) {
        PyObject *block = PyList_GET_ITEM(run->blocks, i);
        bool spare = PyList_GET_SIZE(run->blocks) > FEW_BLOCKS || PyArray_DIM((PyArrayObject *)block, 0) > SMALL_BLOCK;
        if (spare && !is_live(block, live, count) && PySequence_DelItem(run->blocks, i) < 0) return 0;
    }
    /* The room to spare serves an array that grows with each trip of a loop. */
    npy_intp shape[] = {bytes + 1 + (bytes < SMALL_BLOCK ? bytes / 8 : 0), 1};
    PyArray_Descr *dtype = PyArray_DescrFromType(NPY_UINT8);
    PyObject *block = outputs_allocate(dtype, 1, shape, false);
    Py_DECREF(dtype);
    bool kept = block && PyList_Append(run->blocks, block) == 0;
    Py_XDECREF(block);
    return kept ? (int64_t)PyArray_BYTES((PyArrayObject *)block) : 0;
}

static int64_t launch(Run *run, int64_t number, const int64_t *words, int64_t units, int64_t ns) {
    const int64_t *table = PyArray_DATA((PyArrayObject *)run->kernels);
    if (!table[number]) {
        enter_python(&run->interpreter);
        Py_XDECREF(PyObject_CallFunction(run->compile, "L", (long long)number));
        if (PyErr_Occurred()) return 0;
    }
    KernelFunction function = (KernelFunction)table[number];
    if (ns < 2 * NS_PER_THREAD) return function(NULL, words, 0, units), 1;
    int threads = (int)Py_MIN(run->threads, ns / NS_PER_THREAD);
    int64_t chunks = Py_MAX(threads > 1 ? threads * CHUNKS_PER_THREAD : 1, ns / LONGEST_CHUNK_NS);
    int64_t chunk = Py_MAX(1, (units + chunks - 1) / chunks);
    void *none[1];
    Job job = {function, none, 0, words, units, chunk, 1, threads, 0, false};
    const Interrupt interrupt = {signal_raised, &run->interpreter};
    leave_python(&run->interpreter);
    run->interpreter.shared = threads > 1;
    JobOutcome outcome = threads_run(&job, &interrupt);
    run->interpreter.shared = false;
    return outcome == JOB_DONE;
}

static int64_t pause_briefly(Run *run) {
    if (!run->interpreter.released && PyErr_CheckSignals() < 0) return 0;
    /* A thread asks for the GIL only after 5 ms in which it was never free. Brief releases would starve it. */
    if (!run->interpreter.released && now_ns() - run->paused_at_ns < PAUSE_EVERY_NS) return 1;
    leave_python(&run->interpreter);
    run->paused_at_ns = now_ns();
    return !signal_raised(&run->interpreter);
}

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

/* Whether writing `a` could change an element of `b` at another index. Each is its item size, then as in words. */
static int64_t conflict(Run *run, int64_t rank, const int64_t *a, const int64_t *b) {
    int64_t low[2], high[2], pitch = 0;
    if (!memcmp(a, b, (2 + 2 * rank) * sizeof(int64_t))) return 0;
    for (int side = 0; side < 2; side++) {
        const int64_t *own = side ? b : a, *extents = own + 2, *strides = extents + rank;
        low[side] = own[1], high[side] = own[1] + own[0];
        for (int axis = 0; axis < rank; axis++)
            *(strides[axis] < 0 ? &low[side] : &high[side]) += (extents[axis] - 1) * strides[axis];
    }
    if (high[0] <= low[1] || high[1] <= low[0]) return 0;
    for (int axis = 0; axis < rank; axis++)
        pitch = common_divisor(llabs(a[2 + rank + axis]), common_divisor(llabs(b[2 + rank + axis]), pitch));
    /* Two columns of a matrix interleave, but share no element. */
    int64_t apart = pitch ? ((b[1] - a[1]) % pitch + pitch) % pitch : 0;
    return apart < a[0] || pitch - apart < b[0];
}

static PyObject *find_array(PyObject *list, PyArray_Descr *dtype, int rank, const int64_t *words) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++) {
        PyArrayObject *array = (PyArrayObject *)PyList_GET_ITEM(list, i);
        bool same = PyArray_CheckExact(array) && PyArray_BYTES(array) == (char *)words[1] &&
                    PyArray_NDIM(array) == rank && !PyArray_ISWRITEABLE(array) == !words[0] &&
                    PyArray_EquivTypes(PyArray_DESCR(array), dtype);
        for (int axis = 0; same && axis < rank; axis++)
            same = PyArray_DIM(array, axis) == words[2 + axis] &&
                   (words[2 + axis] < 2 || PyArray_STRIDE(array, axis) == words[2 + rank + axis]);
        if (same) return Py_NewRef(array);
    }
    return NULL;
}

/* An input that is handed back is the same object, and so are two names for one array. */
static PyObject *to_array(Run *run, PyObject *earlier, PyArray_Descr *dtype, int rank, const int64_t *words) {
    PyObject *array = find_array(run->inputs, dtype, rank, words), *base = NULL, *owners[] = {run->blocks, run->inputs};
    if (array || (array = find_array(earlier, dtype, rank, words))) return array;
    const npy_intp *shape = (const npy_intp *)words + 2;
    for (int side = 0; side < 2 && PyArray_MultiplyList(shape, rank); side++)
        for (Py_ssize_t i = 0; !base && i < PyList_GET_SIZE(owners[side]); i++) {
            PyObject *owner = PyList_GET_ITEM(owners[side], i);
            if (PyArray_CheckExact(owner) && contains(owner, words[1])) base = owner;
        }
    Py_INCREF(dtype);
    if (!base) return PyArray_Zeros(rank, shape, dtype, 0);
    int flags = words[0] ? NPY_ARRAY_WRITEABLE : 0;
    array = PyArray_NewFromDescr(&PyArray_Type, dtype, rank, shape, shape + rank, (void *)words[1], flags, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(base)) < 0) Py_CLEAR(array);
    return array;
}

static PyObject *to_number(PyArray_Descr *dtype, const int64_t *words) {
    if (words[0] == PYTHON_NUMBER && dtype->type_num == NPY_INT64) return PyLong_FromLongLong(words[1]);
    PyObject *scalar = PyArray_Scalar((void *)(words + 1), dtype, NULL);
    if (scalar && words[0] == PYTHON_NUMBER) Py_SETREF(scalar, PyObject_CallMethod(scalar, "item", NULL));
    return scalar;
}

static int64_t hand_over(Run *run, int64_t number, const int64_t *words) {
    enter_python(&run->interpreter);
    PyObject *forms, *receiver, *values;
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(run->hand_overs, number), "O!O", &PyTuple_Type, &forms, &receiver) ||
        !(values = PyList_New(0)))
        return 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(forms) && !PyErr_Occurred(); i++) {
        PyObject *form = PyTuple_GET_ITEM(forms, i), *value;
        if (PyLong_Check(form)) {
            value = Py_NewRef(PyList_GET_ITEM(run->inputs, PyLong_AsSsize_t(form)));
        } else {
            PyArray_Descr *dtype = (PyArray_Descr *)PyTuple_GET_ITEM(form, 0);
            int rank = (int)PyLong_AsLong(PyTuple_GET_ITEM(form, 1));
            value = words[0] == UNBOUND ? Py_NewRef(Py_NotImplemented)
                    : rank < 0          ? to_number(dtype, words)
                                        : to_array(run, values, dtype, rank, words);
            words += rank < 0 ? 3 : 2 + 2 * rank;
        }
        if (value) PyList_Append(values, value);
        Py_XDECREF(value);
    }
    if (!PyErr_Occurred() && receiver == Py_None) run->result = Py_BuildValue("LO", (long long)number, values);
    if (!PyErr_Occurred() && receiver != Py_None) Py_XDECREF(PyObject_CallOneArg(receiver, values));
    Py_DECREF(values);
    return !PyErr_Occurred();
}

static bool are_apart(const Run *run, PyObject *pairs) {
    for (Py_ssize_t i = 0; i + 1 < PyTuple_GET_SIZE(pairs); i += 2) {
        char *low[2], *high[2];
        for (int side = 0; side < 2; side++) {
            PyObject *array = PyList_GET_ITEM(run->inputs, PyLong_AsSsize_t(PyTuple_GET_ITEM(pairs, i + side)));
            array_span((PyArrayObject *)array, &low[side], &high[side]);
        }
        if (high[0] > low[1] && high[1] > low[0]) return false;
    }
    return true;
}

PyObject *routine_run(PyObject *module, PyObject *args) {
    Run run = {0};
    PyObject *frame, *pairs;
    unsigned long long address;
    if (!PyArg_ParseTuple(args, "(KO!O!O!O!O)O!n", &address, &ReadsType, &run.reads, &PyTuple_Type, &pairs,
                          &PyArray_Type, &run.kernels, &PyTuple_Type, &run.hand_overs, &run.compile, &PyDict_Type,
                          &frame, &run.threads))
        return NULL;
    const Reads *reads = (Reads *)run.reads;
    int64_t *words = PyMem_New(int64_t, reads->word_count + 1);
    if (!words) return PyErr_NoMemory();
    run.inputs = PyList_New(reads->count), run.blocks = PyList_New(0);
    if (run.inputs && run.blocks && reads_take(reads, frame, PySequence_Fast_ITEMS(run.inputs), words) &&
        are_apart(&run, pairs)) {
        void *services[] = {&run, allocate, launch, pause_briefly, conflict, hand_over};
        ((KernelFunction)address)(services, words, 0, 0);
        enter_python(&run.interpreter);
    }
    PyMem_Free(words);
    Py_XDECREF(run.inputs);
    Py_XDECREF(run.blocks);
    return run.result || PyErr_Occurred() ? run.result : Py_NewRef(Py_None);
}
