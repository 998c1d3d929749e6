/* The control flow runner. It calls functions, which are mostly dispatchers, on arrays that it keeps in
 * registers, and it branches and loops on those arrays' values. Register -1 always holds None.
 * runtime/control_flow.py documents the steps that are run here. */
#include "module.h"

#include <math.h>

enum { CALL, MOVE, BRANCH, LOOP };
enum { NOT_ON_HOST, NOT_ONE_NUMBER, TOO_MANY_SIZES };

#define MAX_SIZES 1024
#define MAX_SYMBOLIC_SIZES 32 /* in one array */
#define TRIPS_PER_YIELD 256

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *description; /* the constructor's arguments, which own the next three */
    PyObject *steps, *results, *failure;
    Py_ssize_t input_count, register_count;
} ControlFlow;

typedef struct {
    const ControlFlow *flow;
    PyObject **registers; /* owned; NULL stands for None */
} Run;

static PyObject **place_of(const Run *run, PyObject *number) {
    Py_ssize_t index = PyLong_AsSsize_t(number);
    if (index >= -1 && index < run->flow->register_count && !PyErr_Occurred()) return run->registers + index;
    return PyErr_Occurred() ? NULL : (PyObject **)PyErr_Format(PyExc_ValueError, "there is no register %zd", index);
}

/* Returns a borrowed reference. */
static PyObject *load(const Run *run, PyObject *number) {
    PyObject **place = place_of(run, number);
    return !place ? NULL : *place ? *place : Py_None;
}

/* Steals the value. A NumPy scalar is kept as an array, so that each value has one form. */
static int store(Run *run, PyObject *number, PyObject *value) {
    if (value && PyArray_IsScalar(value, Generic)) Py_SETREF(value, PyArray_FromScalar(value, NULL));
    PyObject **place = value ? place_of(run, number) : NULL;
    if (place && place >= run->registers)
        Py_XSETREF(*place, value);
    else
        Py_XDECREF(value);
    return place ? 0 : -1;
}

static int store_all(Run *run, PyObject *numbers, PyObject *values) {
    if (!values) return -1;
    bool stored = PyTuple_Check(values) && PyTuple_GET_SIZE(values) >= PyTuple_GET_SIZE(numbers);
    if (!stored) PyErr_SetString(PyExc_TypeError, "a step must give a tuple with a value for each result");
    for (Py_ssize_t i = 0; stored && i < PyTuple_GET_SIZE(numbers); i++)
        stored = store(run, PyTuple_GET_ITEM(numbers, i), Py_NewRef(PyTuple_GET_ITEM(values, i))) == 0;
    Py_DECREF(values);
    return stored ? 0 : -1;
}

static PyObject *load_all(const Run *run, PyObject *numbers) {
    PyObject *values = PyTuple_New(PyTuple_GET_SIZE(numbers));
    for (Py_ssize_t i = 0; values && i < PyTuple_GET_SIZE(numbers); i++) {
        PyObject *value = load(run, PyTuple_GET_ITEM(numbers, i));
        if (value)
            PyTuple_SET_ITEM(values, i, Py_NewRef(value));
        else
            Py_CLEAR(values);
    }
    return values;
}

static void *fail(const Run *run, PyObject *label, int cause, PyObject *value) {
    PyObject *error = PyObject_CallFunction(run->flow->failure, "OiO", label, cause, value);
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

static PyArrayObject *load_host_array(const Run *run, PyObject *number, PyObject *label) {
    PyObject *value = load(run, number);
    return !value || PyArray_Check(value) ? (PyArrayObject *)value : fail(run, label, NOT_ON_HOST, value);
}

/* Reads a condition or a trip count. For register -1 it leaves `*result` as it is. */
static int load_number(const Run *run, PyObject *number, PyObject *label, int64_t *result) {
    if (PyLong_AsSsize_t(number) == -1) return PyErr_Occurred() ? -1 : 0;
    PyArrayObject *array = load_host_array(run, number, label);
    if (array && PyArray_SIZE(array) != 1) array = fail(run, label, NOT_ONE_NUMBER, (PyObject *)array);
    PyObject *item = array ? PyArray_GETITEM(array, PyArray_DATA(array)) : NULL;
    if (item) *result = PyLong_AsLongLong(item);
    Py_XDECREF(item);
    return PyErr_Occurred() ? -1 : 0;
}

/* The array's elements as a list of ints that fit int64, or None if they are many or are not all such ints. */
static PyObject *whole_numbers(PyArrayObject *array) {
    int type = PyArray_TYPE(array);
    bool numeric = PyTypeNum_ISINTEGER(type) || type == NPY_FLOAT || type == NPY_DOUBLE;
    if (!numeric || PyArray_SIZE(array) > MAX_SYMBOLIC_SIZES) Py_RETURN_NONE;
    PyObject *numbers = PyList_New(0);
    for (npy_intp i = 0; numbers && i < PyArray_SIZE(array); i++) {
        PyObject *item = PyArray_GETITEM(array, PyArray_BYTES(array) + i * PyArray_ITEMSIZE(array));
        int unfit = 0;
        if (item && PyFloat_Check(item)) {
            double real = PyFloat_AS_DOUBLE(item);
            unfit = !(fabs(real) < 0x1p53) || (double)(int64_t)real != real || (!real && signbit(real));
            if (!unfit) Py_SETREF(item, PyLong_FromDouble(real));
        } else if (item) {
            PyLong_AsLongLongAndOverflow(item, &unfit);
        }
        if (!item || PyList_Append(numbers, item) < 0) Py_CLEAR(numbers);
        Py_XDECREF(item);
        if (numbers && unfit) return Py_DECREF(numbers), Py_NewRef(Py_None);
    }
    return numbers;
}

static int append_bytes(PyObject **bytes, const void *data, Py_ssize_t size) {
    PyBytes_ConcatAndDel(bytes, PyBytes_FromStringAndSize(data, size));
    return *bytes ? 0 : -1;
}

/* Describes an array in `*forms`. Its elements go there too, unless they can join the arguments as ints. */
static int pass_as_sizes(const Run *run, PyObject *size, PyObject *arguments, PyObject **forms) {
    PyObject *number, *label;
    if (!PyArg_ParseTuple(size, "OO", &number, &label)) return -1;
    PyArrayObject *array = load_host_array(run, number, label);
    if (array && PyArray_SIZE(array) > MAX_SIZES) array = fail(run, label, TOO_MANY_SIZES, (PyObject *)array);
    if (!array || !(array = PyArray_GETCONTIGUOUS(array))) return -1;
    PyObject *numbers = whole_numbers(array);
    int64_t form[3 + NPY_MAXDIMS] = {numbers != Py_None, PyArray_ITEMSIZE(array), PyArray_NDIM(array)};
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) form[3 + axis] = PyArray_DIM(array, axis);
    int status = numbers ? append_bytes(forms, form, (3 + PyArray_NDIM(array)) * sizeof(int64_t)) : -1;
    if (status == 0)
        status = numbers == Py_None ? append_bytes(forms, PyArray_DATA(array), PyArray_NBYTES(array))
                                    : PyList_SetSlice(arguments, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, numbers);
    Py_XDECREF(numbers);
    Py_DECREF(array);
    return status;
}

/* Steals the tuple of arrays, and gives a list of them, the sizes' ints and the sizes' forms. */
static PyObject *with_sizes(const Run *run, PyObject *arrays, PyObject *sizes) {
    PyObject *arguments = PySequence_List(arrays), *forms = PyBytes_FromString("");
    Py_DECREF(arrays);
    int status = arguments && forms ? 0 : -1;
    for (Py_ssize_t i = 0; status == 0 && i < PyTuple_GET_SIZE(sizes); i++)
        status = pass_as_sizes(run, PyTuple_GET_ITEM(sizes, i), arguments, &forms);
    if (status < 0 || PyList_Append(arguments, forms) < 0) Py_CLEAR(arguments);
    Py_XDECREF(forms);
    return arguments;
}

static int run_block(Run *run, PyObject *steps);

static int run_call(Run *run, PyObject *step) {
    PyObject *kind, *function, *arrays, *sizes, *results;
    if (!PyArg_ParseTuple(step, "OOO!O!O!", &kind, &function, &PyTuple_Type, &arrays, &PyTuple_Type, &sizes,
                          &PyTuple_Type, &results))
        return -1;
    PyObject *arguments = load_all(run, arrays);
    if (arguments && PyTuple_GET_SIZE(sizes)) arguments = with_sizes(run, arguments, sizes);
    if (!arguments) return -1;
    PyObject *values = PyObject_Vectorcall(function, PySequence_Fast_ITEMS(arguments), Py_SIZE(arguments), NULL);
    Py_DECREF(arguments);
    return store_all(run, results, values);
}

static int run_move(Run *run, PyObject *step) {
    PyObject *kind, *sources, *targets;
    if (!PyArg_ParseTuple(step, "OO!O!", &kind, &PyTuple_Type, &sources, &PyTuple_Type, &targets)) return -1;
    return store_all(run, targets, load_all(run, sources));
}

static int run_branch(Run *run, PyObject *step) {
    PyObject *kind, *label, *condition, *blocks[2];
    int64_t holds = 0;
    if (!PyArg_ParseTuple(step, "OOOOO", &kind, &label, &condition, &blocks[1], &blocks[0]) ||
        load_number(run, condition, label, &holds) < 0)
        return -1;
    return run_block(run, blocks[holds != 0]);
}

static int run_trip(Run *run, PyObject *counter, int64_t trip, PyObject *body, PyObject *collected, PyObject *trips) {
    if (trip % TRIPS_PER_YIELD == TRIPS_PER_YIELD - 1) {
        /* Tiny programs keep the GIL, so a long loop of them would starve other threads. */
        Py_BEGIN_ALLOW_THREADS
        Py_END_ALLOW_THREADS
    }
    PyObject *number = PyErr_CheckSignals() < 0 ? NULL : PyArray_SimpleNew(0, NULL, NPY_INT64);
    if (number) *(int64_t *)PyArray_DATA((PyArrayObject *)number) = trip;
    if (store(run, counter, number) < 0 || run_block(run, body) < 0) return -1;
    if (!PyTuple_GET_SIZE(collected)) return 0;
    PyObject *values = load_all(run, collected);
    int status = values ? PyList_Append(trips, values) : -1;
    Py_XDECREF(values);
    return status;
}

static int run_loop(Run *run, PyObject *step) {
    PyObject *kind, *label, *count, *condition, *counter, *body, *collected, *target;
    int64_t limit = INT64_MAX, holds = 1;
    if (!PyArg_ParseTuple(step, "OOOOOOO!O", &kind, &label, &count, &condition, &counter, &body, &PyTuple_Type,
                          &collected, &target) ||
        load_number(run, count, label, &limit) < 0)
        return -1;
    PyObject *trips = PyList_New(0);
    for (int64_t trip = 0; trips && holds && trip < limit; trip++)
        if (load_number(run, condition, label, &holds) < 0 ||
            (holds && run_trip(run, counter, trip, body, collected, trips) < 0))
            Py_CLEAR(trips);
    return store(run, target, trips);
}

static int run_block(Run *run, PyObject *steps) {
    static int (*const runners[])(Run *, PyObject *) = {run_call, run_move, run_branch, run_loop};
    if (!PyTuple_Check(steps)) return PyErr_Format(PyExc_TypeError, "a block is a tuple of steps"), -1;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(steps); i++) {
        PyObject *step = PyTuple_GET_ITEM(steps, i);
        long kind = PyTuple_Check(step) && PyTuple_GET_SIZE(step) ? PyLong_AsLong(PyTuple_GET_ITEM(step, 0)) : -1;
        if (kind < CALL || kind > LOOP) return PyErr_Format(PyExc_ValueError, "that is not a step"), -1;
        if (runners[kind](run, step) < 0) return -1;
    }
    return 0;
}

static PyObject *flow_call(PyObject *callable, PyObject *const *args, size_t flags, PyObject *keywords) {
    const ControlFlow *self = (ControlFlow *)callable;
    if (keywords || PyVectorcall_NARGS(flags) != self->input_count)
        return PyErr_Format(PyExc_TypeError, "the control flow takes %zd inputs", self->input_count);
    PyObject **memory = PyMem_Calloc(self->register_count + 1, sizeof(PyObject *));
    if (!memory) return PyErr_NoMemory();
    Run run = {self, memory + 1};
    for (Py_ssize_t i = 0; i < self->input_count; i++) run.registers[i] = Py_NewRef(args[i]);
    PyObject *results = run_block(&run, self->steps) < 0 ? NULL : load_all(&run, self->results);
    for (Py_ssize_t i = 0; i < self->register_count; i++) Py_XDECREF(run.registers[i]);
    PyMem_Free(memory);
    return results;
}

static PyObject *flow_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    ControlFlow *self = (ControlFlow *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->vectorcall = flow_call;
    self->description = Py_NewRef(args);
    if (PyArg_ParseTuple(args, "nnOO!O", &self->input_count, &self->register_count, &self->steps, &PyTuple_Type,
                         &self->results, &self->failure) &&
        (self->input_count < 0 || self->input_count > self->register_count))
        PyErr_SetString(PyExc_ValueError, "each input needs a register");
    if (PyErr_Occurred()) Py_CLEAR(self);
    return (PyObject *)self;
}

static int flow_traverse(ControlFlow *self, visitproc visit, void *arg) {
    Py_VISIT(self->description);
    return 0;
}

static void flow_dealloc(ControlFlow *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->description);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject ControlFlowType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "kernelwise._kwnative.ControlFlow",
    .tp_doc = "ControlFlow(input_count, register_count, steps, results, failure)",
    .tp_basicsize = sizeof(ControlFlow),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = flow_new,
    .tp_dealloc = (destructor)flow_dealloc,
    .tp_traverse = (traverseproc)flow_traverse,
    .tp_vectorcall_offset = offsetof(ControlFlow, vectorcall),
    .tp_call = PyVectorcall_Call,
};
