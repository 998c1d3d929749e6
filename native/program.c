/* The plan runner. A program numbers its buffers as slots: its operands, its constants, the arrays that it
 * allocates, and last a status word (slot -1). It does not check the operands' shapes and strides, because
 * the call cache has matched them. core/kernels/plan.py documents the tuples that are parsed here. */
#include "module.h"

#include <unistd.h>

#define SLOTS_ON_STACK 16
#define SIGNAL_CHECK_NS 20000000

typedef struct {
    Py_ssize_t slot, offset;
    ArraySpec view; /* only for a Python step, which needs arrays rather than addresses */
} Place;

typedef struct {
    Job job;
    PyObject *callable; /* instead of job.function */
    PyObject *failure;  /* makes the exception to raise if the step sets the status word */
    bool brief;         /* not worth releasing the GIL for */
    Place *places;
} Step;

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *description; /* the constructor's arguments, which own all that is borrowed below */
    PyObject *constants, *results;
    Py_ssize_t operand_count, allocation_count, step_count, slot_count;
    ArraySpec *allocations;
    Step *steps;
    bool scalar_results;
} Program;

typedef struct {
    PyObject *array; /* owned; NULL for a Python scalar */
    char *data;
    union { int64_t integer; double real; } cell;
} Slot;

static int64_t *parse_integers(PyObject *tuple) {
    Py_ssize_t count = PyTuple_GET_SIZE(tuple);
    int64_t *values = PyMem_Malloc((count + 1) * sizeof(int64_t));
    if (!values) return (int64_t *)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        values[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, i));
        if (values[i] == -1 && PyErr_Occurred()) {
            PyMem_Free(values);
            return NULL;
        }
    }
    return values;
}

_Static_assert(sizeof(npy_intp) == sizeof(int64_t), "kernelwise needs a 64-bit platform");

static int parse_spec(PyObject *description, ArraySpec *spec) {
    PyObject *shape, *strides;
    if (!PyArg_ParseTuple(description, "O!O!O!", &PyArrayDescr_Type, &spec->dtype, &PyTuple_Type, &shape,
                          &PyTuple_Type, &strides))
        return -1;
    spec->rank = (int)PyTuple_GET_SIZE(shape);
    if (PyTuple_GET_SIZE(strides) != spec->rank) {
        PyErr_SetString(PyExc_ValueError, "shape and strides differ in length");
        return -1;
    }
    if (!(spec->shape = (npy_intp *)parse_integers(shape))) return -1;
    if (!(spec->strides = (npy_intp *)parse_integers(strides))) return -1;
    spec->bytes = PyDataType_ELSIZE(spec->dtype);
    for (int axis = 0; axis < spec->rank; axis++) /* NumPy reports an overflow when it allocates */
        if (__builtin_mul_overflow(spec->bytes, spec->shape[axis], &spec->bytes)) spec->bytes = 0;
    return 0;
}

static void free_spec(ArraySpec *spec) {
    PyMem_Free(spec->shape);
    PyMem_Free(spec->strides);
}

static int check_slot(const Program *self, Py_ssize_t slot) {
    if (slot >= 0 && slot < self->slot_count) return 0;
    if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "the program has no slot %zd", slot);
    return -1;
}

static int parse_step(const Program *self, PyObject *description, Step *step) {
    PyObject *function, *places, *parameters, *owner;
    long long units, chunk, grain;
    Py_ssize_t scratch;
    int brief;
    Job *job = &step->job;
    if (!PyArg_ParseTuple(description, "OO!O!LLinpOOL", &function, &PyTuple_Type, &places, &PyTuple_Type,
                          &parameters, &units, &chunk, &job->threads, &scratch, &brief, &step->failure, &owner, &grain))
        return -1;
    if (PyTuple_GET_SIZE(places) >= MAX_ARRAYS || chunk < 1) {
        PyErr_Format(PyExc_ValueError, "a launch takes under %d arrays and a positive chunk", MAX_ARRAYS);
        return -1;
    }
    job->units = units, job->chunk = chunk, job->grain = grain, job->scratch = scratch, step->brief = brief;
    if (!PyLong_Check(function))
        step->callable = function;
    else if (!(job->function = (KernelFunction)PyLong_AsVoidPtr(function)))
        return PyErr_Format(PyExc_ValueError, "a launch needs a function's address"), -1;
    if (!(job->parameters = parse_integers(parameters))) return -1;
    if (!(step->places = PyMem_Calloc(PyTuple_GET_SIZE(places) + 1, sizeof(Place)))) return PyErr_NoMemory(), -1;
    job->array_count = (int)PyTuple_GET_SIZE(places);
    for (int i = 0; i < job->array_count; i++) {
        Place *place = &step->places[i];
        PyObject *view = NULL;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(places, i), "nn|O!", &place->slot, &place->offset, &PyTuple_Type,
                              &view))
            return -1;
        if (place->slot == -1) place->slot = self->slot_count - 1;
        if (check_slot(self, place->slot) < 0 || (view && parse_spec(view, &place->view) < 0)) return -1;
    }
    return 0;
}

static PyObject *program_call(PyObject *self, PyObject *const *args, size_t flags, PyObject *keywords) {
    if (keywords) return PyErr_Format(PyExc_TypeError, "a program takes no keywords");
    return program_run(self, args, PyVectorcall_NARGS(flags));
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Program *self = (Program *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    PyObject *allocations, *steps;
    int scalar_results;
    self->vectorcall = program_call;
    self->description = Py_NewRef(args);
    if (!PyArg_ParseTuple(args, "nO!O!O!Op", &self->operand_count, &PyTuple_Type, &self->constants,
                          &PyTuple_Type, &allocations, &PyTuple_Type, &steps, &self->results, &scalar_results))
        goto fail;
    self->scalar_results = scalar_results;
    self->allocations = PyMem_Calloc(PyTuple_GET_SIZE(allocations) + 1, sizeof(ArraySpec));
    self->steps = PyMem_Calloc(PyTuple_GET_SIZE(steps) + 1, sizeof(Step));
    if (!self->allocations || !self->steps) {
        PyErr_NoMemory();
        goto fail;
    }
    self->allocation_count = PyTuple_GET_SIZE(allocations);
    self->step_count = PyTuple_GET_SIZE(steps);
    self->slot_count = self->operand_count + PyTuple_GET_SIZE(self->constants) + self->allocation_count + 1;
    for (Py_ssize_t i = 0; i < self->allocation_count; i++)
        if (parse_spec(PyTuple_GET_ITEM(allocations, i), &self->allocations[i]) < 0) goto fail;
    for (Py_ssize_t i = 0; i < self->step_count; i++)
        if (parse_step(self, PyTuple_GET_ITEM(steps, i), &self->steps[i]) < 0) goto fail;
    return (PyObject *)self;
fail:
    Py_DECREF(self);
    return NULL;
}

static int program_traverse(Program *self, visitproc visit, void *arg) {
    Py_VISIT(self->description);
    return 0;
}

static void program_dealloc(Program *self) {
    PyObject_GC_UnTrack(self);
    for (Py_ssize_t i = 0; i < self->allocation_count; i++) free_spec(&self->allocations[i]);
    for (Py_ssize_t i = 0; i < self->step_count; i++) {
        Step *step = &self->steps[i];
        for (int j = 0; j < step->job.array_count; j++) free_spec(&step->places[j].view);
        PyMem_Free(step->places);
        PyMem_Free((void *)step->job.parameters);
    }
    PyMem_Free(self->allocations);
    PyMem_Free(self->steps);
    Py_XDECREF(self->description);
    Py_TYPE(self)->tp_free(self);
}

/* A Python int is passed as int64 where it fits, else as uint64, else as a double. */
static int store_integer(Slot *slot, PyObject *value) {
    int overflow;
    slot->cell.integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow > 0) {
        slot->cell.integer = (int64_t)PyLong_AsUnsignedLongLong(value);
        if (!PyErr_Occurred()) return 0;
        PyErr_Clear();
    }
    if (overflow) slot->cell.real = PyLong_AsDouble(value);
    return PyErr_Occurred() ? -1 : 0;
}

static int hold_array(Slot *slot, PyObject *owned) {
    slot->array = owned;
    if (owned) slot->data = PyArray_BYTES((PyArrayObject *)owned);
    return owned ? 0 : -1;
}

static int bind(Slot *slot, PyObject *value) {
    if (PyArray_Check(value)) return hold_array(slot, Py_NewRef(value));
    if (PyArray_IsScalar(value, Generic)) return hold_array(slot, PyArray_FromScalar(value, NULL));
    slot->data = (char *)&slot->cell;
    if (PyBool_Check(value)) return *slot->data = value == Py_True, 0;
    if (PyLong_Check(value)) return store_integer(slot, value);
    slot->cell.real = PyFloat_AsDouble(value);
    return PyErr_Occurred() ? -1 : 0;
}

static int call_python(const Step *step, const Slot *slots, PyObject *const *operands) {
    PyObject *views = PyTuple_New(step->job.array_count);
    for (int i = 0; views && i < step->job.array_count; i++) {
        const Place *place = &step->places[i];
        const Slot *slot = &slots[place->slot];
        PyObject *view;
        if (!slot->array) {
            view = Py_NewRef(operands[place->slot]);
        } else if (!place->view.dtype) {
            view = Py_NewRef(slot->array);
        } else {
            Py_INCREF(place->view.dtype);
            view = PyArray_NewFromDescr(&PyArray_Type, place->view.dtype, place->view.rank, place->view.shape,
                                        place->view.strides, slot->data + place->offset,
                                        PyArray_FLAGS((PyArrayObject *)slot->array) & NPY_ARRAY_WRITEABLE, NULL);
            if (view && PyArray_SetBaseObject((PyArrayObject *)view, Py_NewRef(slot->array)) < 0) Py_CLEAR(view);
        }
        if (view)
            PyTuple_SET_ITEM(views, i, view);
        else
            Py_CLEAR(views);
    }
    PyObject *result = views ? PyObject_Call(step->callable, views, NULL) : NULL;
    Py_XDECREF(views);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* Tracks whether the calling thread has released the GIL, and when it must next check for signals. */
typedef struct {
    PyThreadState *released;
    int64_t next_signal_check;
    bool shared; /* worker threads may be running part of the current launch */
} Interpreter;

static void enter_python(Interpreter *interpreter) {
    if (interpreter->released) PyEval_RestoreThread(interpreter->released);
    interpreter->released = NULL;
}

static void leave_python(Interpreter *interpreter) {
    if (interpreter->released) return;
    interpreter->released = PyEval_SaveThread();
    interpreter->next_signal_check = now_ns() + SIGNAL_CHECK_NS;
}

static int signal_raised(void *context) {
    Interpreter *interpreter = context;
    if (now_ns() < interpreter->next_signal_check) return 0;
    enter_python(interpreter);
    pid_t process = getpid();
    int raised = PyErr_CheckSignals();
    if (!raised && interpreter->shared && getpid() != process) {
        PyErr_SetString(PyExc_RuntimeError, "a signal handler forked during a threaded op, which the child cannot finish");
        raised = -1;
    }
    leave_python(interpreter);
    return raised;
}

static int run_steps(const Program *self, Slot *slots, PyObject *const *operands) {
    Interpreter interpreter = {NULL, 0, false};
    const Interrupt interrupt = {signal_raised, &interpreter};
    const int64_t *status = &slots[self->slot_count - 1].cell.integer;
    for (const Step *step = self->steps; step < self->steps + self->step_count; step++) {
        if (step->callable) {
            enter_python(&interpreter);
            if (call_python(step, slots, operands) < 0) return -1;
            continue;
        }
        void *arrays[MAX_ARRAYS];
        Job job = step->job;
        job.arrays = arrays;
        for (int i = 0; i < job.array_count; i++) arrays[i] = slots[step->places[i].slot].data + step->places[i].offset;
        JobOutcome outcome = JOB_DONE;
        interpreter.shared = job.threads > 1;
        if (!step->brief) leave_python(&interpreter);
        if (step->brief && job.threads == 1 && !job.scratch)
            job.function(arrays, job.parameters, 0, job.units * job.grain);
        else
            outcome = threads_run(&job, interpreter.released ? &interrupt : NULL);
        if (outcome == JOB_DONE && !*status) continue;
        enter_python(&interpreter);
        if (outcome == JOB_OUT_OF_MEMORY) PyErr_NoMemory();
        PyObject *error = outcome == JOB_DONE ? PyObject_CallNoArgs(step->failure) : NULL;
        if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_XDECREF(error);
        return -1;
    }
    enter_python(&interpreter);
    return 0;
}

/* Returns the array in a slot, or a tuple of arrays for a tuple of slots. */
static PyObject *collect(const Program *self, const Slot *slots, PyObject *wanted) {
    if (PyTuple_Check(wanted)) {
        PyObject *results = PyTuple_New(PyTuple_GET_SIZE(wanted));
        for (Py_ssize_t i = 0; results && i < PyTuple_GET_SIZE(wanted); i++) {
            PyObject *result = collect(self, slots, PyTuple_GET_ITEM(wanted, i));
            if (result)
                PyTuple_SET_ITEM(results, i, result);
            else
                Py_CLEAR(results);
        }
        return results;
    }
    Py_ssize_t slot = PyLong_AsSsize_t(wanted);
    if (check_slot(self, slot) < 0) return NULL;
    if (!slots[slot].array) return PyErr_Format(PyExc_TypeError, "slot %zd holds no array", slot);
    PyObject *result = Py_NewRef(slots[slot].array);
    return self->scalar_results && slot >= self->operand_count ? PyArray_Return((PyArrayObject *)result) : result;
}

PyObject *program_run(PyObject *program, PyObject *const *operands, Py_ssize_t count) {
    const Program *self = (Program *)program;
    if (count != self->operand_count)
        return PyErr_Format(PyExc_TypeError, "the program takes %zd operands", self->operand_count);
    Slot on_stack[SLOTS_ON_STACK];
    Slot *slots = self->slot_count <= SLOTS_ON_STACK ? on_stack : PyMem_Malloc(self->slot_count * sizeof(Slot));
    if (!slots) return PyErr_NoMemory();
    memset(slots, 0, self->slot_count * sizeof(Slot));

    PyObject *result = NULL;
    Slot *slot = slots;
    for (Py_ssize_t i = 0; i < count; i++)
        if (bind(slot++, operands[i]) < 0) goto done;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->constants); i++)
        if (bind(slot++, PyTuple_GET_ITEM(self->constants, i)) < 0) goto done;
    for (Py_ssize_t i = 0; i < self->allocation_count; i++)
        if (hold_array(slot++, outputs_allocate(&self->allocations[i])) < 0) goto done;
    slot->data = (char *)&slot->cell;
    if (run_steps(self, slots, operands) == 0) result = collect(self, slots, self->results);
done:
    for (Py_ssize_t i = 0; i < self->slot_count; i++) Py_XDECREF(slots[i].array);
    if (slots != on_stack) PyMem_Free(slots);
    return result;
}

PyTypeObject ProgramType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "kernelwise._kwnative.Program",
    .tp_doc = "Program(operand_count, constants, allocations, launches, results, scalar_results)",
    .tp_basicsize = sizeof(Program),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = program_new,
    .tp_dealloc = (destructor)program_dealloc,
    .tp_traverse = (traverseproc)program_traverse,
    .tp_vectorcall_offset = offsetof(Program, vectorcall),
    .tp_call = PyVectorcall_Call,
};
