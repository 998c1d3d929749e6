/* The plan runner. A program numbers its buffers in one row of slots: the operands it is called
 * with, its constants, the arrays it allocates, and last a status word (slot -1). All its numbers lie
 * in one row of words. Where some are formulas of the operands' sizes, each call fills in a copy of
 * that row. The runner trusts the call cache for all that no guard checks, such as dtypes and ranks.
 * core/kernels/plan.py documents the tuples that are parsed here. */
#include "module.h"

#include <unistd.h>

#define SLOTS_ON_STACK 16
#define WORDS_ON_STACK 512
#define SIGNAL_CHECK_NS 20000000

_Static_assert(sizeof(npy_intp) == sizeof(int64_t), "kernelwise needs a 64-bit platform");

/* A field called `at` is a position among the words. */
typedef struct {
    PyArray_Descr *dtype;
    int rank;
    Py_ssize_t at;  /* the shape, and then the strides */
    bool temporary; /* it is allocated, but is not a result */
} ArraySpec;

typedef struct {
    Py_ssize_t slot, at; /* the offset in bytes */
    ArraySpec view;      /* only for a Python step, which needs arrays rather than addresses */
} Place;

enum { UNITS, CHUNK, THREADS, SCRATCH, BRIEF, GRAIN, PARAMETERS };

typedef struct {
    KernelFunction function;
    PyObject *callable; /* instead of the function */
    PyObject *failure;  /* makes the exception to raise if the step sets the status word */
    Py_ssize_t at;      /* the words of the enum above */
    int place_count, flushes;
    Place *places;
} Step;

typedef struct {
    int64_t *values;
    Py_ssize_t count, capacity;
} Words;

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *description; /* the constructor's arguments, which own all that is borrowed below */
    PyObject *constants, *results, *formulas, *tallies;
    Py_ssize_t operand_count, allocation_count, step_count, slot_count;
    Py_ssize_t constants_at, tallies_at;
    char **constant_data; /* NULL for a constant that is no array */
    ArraySpec *allocations;
    Step *steps;
    Words words, code;
    Words patches; /* pairs of a word's position and the register that holds its value */
    bool scalar_results;
} Program;

typedef struct {
    PyObject *array; /* NULL for a Python scalar */
    bool borrowed;   /* the program owns the array, and not the slot */
    char *data;
    union { int64_t integer; double real; } cell;
} Slot;

static int append(Words *words, int64_t value) {
    if (value == -1 && PyErr_Occurred()) return -1;
    if (words->count == words->capacity) {
        int64_t *grown = PyMem_Realloc(words->values, (2 * words->capacity + 32) * sizeof(int64_t));
        if (!grown) return PyErr_NoMemory(), -1;
        words->values = grown, words->capacity = 2 * words->capacity + 32;
    }
    words->values[words->count++] = value;
    return 0;
}

/* Append a word for an int or a formula. */
static int parse_number(Program *self, PyObject *number) {
    if (self->formulas == Py_None || PyLong_Check(number)) return append(&self->words, PyLong_AsLongLong(number));
    PyObject *reg = PyObject_CallMethod(self->formulas, "register", "O", number);
    bool parsed = reg && append(&self->patches, self->words.count) == 0 &&
                  append(&self->patches, PyLong_AsLongLong(reg)) == 0;
    Py_XDECREF(reg);
    return parsed ? append(&self->words, 1) : -1;
}

static int parse_numbers(Program *self, PyObject *tuple) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); i++)
        if (parse_number(self, PyTuple_GET_ITEM(tuple, i)) < 0) return -1;
    return 0;
}

static int parse_spec(Program *self, PyObject *description, ArraySpec *spec) {
    PyObject *shape, *strides;
    if (!PyArg_ParseTuple(description, "O!O!O!", &PyArrayDescr_Type, &spec->dtype, &PyTuple_Type, &shape,
                          &PyTuple_Type, &strides))
        return -1;
    spec->rank = (int)PyTuple_GET_SIZE(shape), spec->at = self->words.count;
    if (PyTuple_GET_SIZE(strides) != spec->rank)
        return PyErr_Format(PyExc_ValueError, "shape and strides differ in length"), -1;
    return parse_numbers(self, shape) < 0 ? -1 : parse_numbers(self, strides);
}

static int check_slot(const Program *self, Py_ssize_t slot) {
    if (slot >= 0 && slot < self->slot_count) return 0;
    if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "the program has no slot %zd", slot);
    return -1;
}

static int parse_step(Program *self, PyObject *description, Step *step) {
    PyObject *function, *places, *parameters, *numbers[PARAMETERS], *unread;
    if (!PyArg_ParseTuple(description, "OO!O!OOOOOOOOp|O", &function, &PyTuple_Type, &places, &PyTuple_Type,
                          &parameters, &numbers[UNITS], &numbers[CHUNK], &numbers[THREADS], &numbers[SCRATCH],
                          &numbers[BRIEF], &step->failure, &unread, &numbers[GRAIN], &step->flushes, &unread))
        return -1;
    step->at = self->words.count;
    for (int i = 0; i < PARAMETERS; i++)
        if (parse_number(self, numbers[i]) < 0) return -1;
    if (parse_numbers(self, parameters) < 0) return -1;
    if (PyTuple_GET_SIZE(places) >= MAX_ARRAYS || self->words.values[step->at + CHUNK] < 1)
        return PyErr_Format(PyExc_ValueError, "a launch takes under %d arrays and a positive chunk", MAX_ARRAYS), -1;
    if (!PyLong_Check(function))
        step->callable = function;
    else if (!(step->function = (KernelFunction)PyLong_AsVoidPtr(function)))
        return PyErr_Format(PyExc_ValueError, "a launch needs a function's address"), -1;
    step->place_count = (int)PyTuple_GET_SIZE(places);
    if (!(step->places = PyMem_Calloc(step->place_count + 1, sizeof(Place)))) return PyErr_NoMemory(), -1;
    for (int i = 0; i < step->place_count; i++) {
        Place *place = &step->places[i];
        PyObject *offset, *view = NULL;
        place->at = self->words.count;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(places, i), "nO|O!", &place->slot, &offset, &PyTuple_Type, &view) ||
            parse_number(self, offset) < 0)
            return -1;
        if (place->slot == -1) place->slot = self->slot_count - 1;
        if (check_slot(self, place->slot) < 0 || (view && parse_spec(self, view, &place->view) < 0)) return -1;
    }
    return 0;
}

/* A constant that is a tuple of numbers becomes an int64 array in each call. */
static int parse_constants_and_tallies(Program *self) {
    self->constants_at = self->words.count;
    self->constant_data = PyMem_Calloc(PyTuple_GET_SIZE(self->constants) + 1, sizeof(char *));
    if (!self->constant_data) return PyErr_NoMemory(), -1;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->constants); i++) {
        PyObject *constant = PyTuple_GET_ITEM(self->constants, i);
        if (PyArray_Check(constant)) self->constant_data[i] = PyArray_BYTES((PyArrayObject *)constant);
        if (PyTuple_Check(constant) && parse_numbers(self, constant) < 0) return -1;
    }
    self->tallies_at = self->words.count;
    for (Py_ssize_t i = 0; self->tallies && i < PyTuple_GET_SIZE(self->tallies); i++) {
        PyObject *amounts, *calls, *elements;
        if (!tally_parse(PyTuple_GET_ITEM(self->tallies, i), &amounts) ||
            !PyArg_ParseTuple(amounts, "OO", &calls, &elements) || parse_numbers(self, amounts) < 0)
            return -1;
    }
    return 0;
}

/* This comes last, because parsing a formula adds instructions. */
static int parse_code(Program *self) {
    if (self->formulas == Py_None) return 0;
    PyObject *code = PyObject_CallMethod(self->formulas, "code", NULL);
    for (Py_ssize_t i = 0; code && i < PyTuple_Size(code); i++)
        if (append(&self->code, PyLong_AsLongLong(PyTuple_GET_ITEM(code, i))) < 0) break;
    Py_XDECREF(code);
    if (PyErr_Occurred()) return -1;
    bool valid = formulas_are_valid((Instruction *)self->code.values, self->code.count / 3, self->operand_count);
    for (Py_ssize_t i = 1; i < self->patches.count; i += 2)
        valid &= (uint64_t)self->patches.values[i] < (uint64_t)self->code.count / 3;
    return valid ? 0 : (PyErr_Format(PyExc_ValueError, "the program's formulas are not valid"), -1);
}

static bool names_slot(PyObject *results, Py_ssize_t slot) {
    if (!PyTuple_Check(results)) return PyLong_AsSsize_t(results) == slot;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(results); i++)
        if (names_slot(PyTuple_GET_ITEM(results, i), slot)) return true;
    return false;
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
    self->formulas = Py_None;
    if (!PyArg_ParseTuple(args, "nO!O!O!Op|OO!", &self->operand_count, &PyTuple_Type, &self->constants, &PyTuple_Type,
                          &allocations, &PyTuple_Type, &steps, &self->results, &scalar_results, &self->formulas,
                          &PyTuple_Type, &self->tallies))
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
        if (parse_spec(self, PyTuple_GET_ITEM(allocations, i), &self->allocations[i]) < 0) goto fail;
    for (Py_ssize_t i = 0; i < self->allocation_count; i++)
        self->allocations[i].temporary = !names_slot(self->results, self->slot_count - 1 - self->allocation_count + i);
    if (PyErr_Occurred()) goto fail;
    for (Py_ssize_t i = 0; i < self->step_count; i++)
        if (parse_step(self, PyTuple_GET_ITEM(steps, i), &self->steps[i]) < 0) goto fail;
    if (parse_constants_and_tallies(self) == 0 && parse_code(self) == 0) return (PyObject *)self;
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
    for (Py_ssize_t i = 0; i < self->step_count; i++) PyMem_Free(self->steps[i].places);
    PyMem_Free(self->constant_data);
    PyMem_Free(self->allocations);
    PyMem_Free(self->steps);
    PyMem_Free(self->words.values);
    PyMem_Free(self->code.values);
    PyMem_Free(self->patches.values);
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

static int call_python(const Step *step, const int64_t *words, const Slot *slots, PyObject *const *operands) {
    PyObject *views = PyTuple_New(step->place_count);
    for (int i = 0; views && i < step->place_count; i++) {
        const Place *place = &step->places[i];
        const Slot *slot = &slots[place->slot];
        PyObject *view;
        if (!slot->array) {
            view = Py_NewRef(operands[place->slot]);
        } else if (!place->view.dtype) {
            view = Py_NewRef(slot->array);
        } else {
            const npy_intp *shape = (const npy_intp *)words + place->view.at;
            Py_INCREF(place->view.dtype);
            view = PyArray_NewFromDescr(&PyArray_Type, place->view.dtype, place->view.rank, shape,
                                        shape + place->view.rank, slot->data + words[place->at],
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

void enter_python(Interpreter *interpreter) {
    if (interpreter->released) PyEval_RestoreThread(interpreter->released);
    interpreter->released = NULL;
}

void leave_python(Interpreter *interpreter) {
    if (interpreter->released) return;
    interpreter->released = PyEval_SaveThread();
    interpreter->next_signal_check = now_ns() + SIGNAL_CHECK_NS;
}

int signal_raised(void *context) {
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

static int run_steps(const Program *self, const int64_t *words, Slot *slots, PyObject *const *operands) {
    Interpreter interpreter = {NULL, 0, false};
    const Interrupt interrupt = {signal_raised, &interpreter};
    const int64_t *status = &slots[self->slot_count - 1].cell.integer;
    for (const Step *step = self->steps; step < self->steps + self->step_count; step++) {
        if (step->callable) {
            enter_python(&interpreter);
            if (call_python(step, words, slots, operands) < 0) return -1;
            continue;
        }
        void *arrays[MAX_ARRAYS];
        const int64_t *own = words + step->at;
        Job job = {step->function, arrays, step->place_count, own + PARAMETERS, own[UNITS],
                   own[CHUNK], own[GRAIN], (int)own[THREADS], own[SCRATCH], step->flushes};
        for (int i = 0; i < job.array_count; i++)
            arrays[i] = slots[step->places[i].slot].data + words[step->places[i].at];
        JobOutcome outcome = JOB_DONE;
        interpreter.shared = job.threads > 1;
        if (!own[BRIEF]) leave_python(&interpreter);
        if (own[BRIEF] && job.threads == 1 && !job.scratch)
            run_units(&job, arrays, 0, job.units);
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

static PyObject *array_of_words(const int64_t **words, npy_intp count) {
    PyObject *array = PyArray_SimpleNew(1, &count, NPY_INT64);
    if (array) memcpy(PyArray_DATA((PyArrayObject *)array), *words, count * sizeof(int64_t));
    *words += count;
    return array;
}

static PyObject *run_with_words(const Program *self, const int64_t *words, PyObject *const *operands) {
    Slot on_stack[SLOTS_ON_STACK];
    Slot *slots = self->slot_count <= SLOTS_ON_STACK ? on_stack : PyMem_Malloc(self->slot_count * sizeof(Slot));
    if (!slots) return PyErr_NoMemory();
    memset(slots, 0, self->slot_count * sizeof(Slot));

    PyObject *result = NULL;
    Slot *slot = slots;
    for (Py_ssize_t i = 0; i < self->operand_count; i++)
        if (bind(slot++, operands[i]) < 0) goto done;
    const int64_t *numbers = words + self->constants_at;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->constants); i++) {
        PyObject *constant = PyTuple_GET_ITEM(self->constants, i);
        if (self->constant_data[i]) /* A model has hundreds, and touching each would miss the caches. */
            *slot++ = (Slot){constant, true, self->constant_data[i], {0}};
        else if ((PyTuple_Check(constant) ? hold_array(slot++, array_of_words(&numbers, PyTuple_GET_SIZE(constant)))
                                          : bind(slot++, constant)) < 0)
            goto done;
    }
    for (const ArraySpec *spec = self->allocations; spec < self->allocations + self->allocation_count; spec++) {
        const npy_intp *shape = (const npy_intp *)words + spec->at;
        if (hold_array(slot++, outputs_allocate(spec->dtype, spec->rank, shape, spec->temporary)) < 0) goto done;
    }
    slot->data = (char *)&slot->cell;
    if (run_steps(self, words, slots, operands) == 0) result = collect(self, slots, self->results);
    for (Py_ssize_t i = 0; result && self->tallies && i < PyTuple_GET_SIZE(self->tallies); i++) {
        int64_t *totals = PyArray_DATA((PyArrayObject *)PyTuple_GET_ITEM(PyTuple_GET_ITEM(self->tallies, i), 0));
        totals[0] += words[self->tallies_at + 2 * i];
        totals[1] += words[self->tallies_at + 2 * i + 1];
    }
done:
    for (Py_ssize_t i = 0; i < self->slot_count; i++)
        if (!slots[i].borrowed) Py_XDECREF(slots[i].array);
    if (slots != on_stack) PyMem_Free(slots);
    return result;
}

PyObject *program_run(PyObject *program, PyObject *const *operands, Py_ssize_t count) {
    const Program *self = (Program *)program;
    if (count != self->operand_count)
        return PyErr_Format(PyExc_TypeError, "the program takes %zd operands", self->operand_count);
    if (!self->code.count) return run_with_words(self, self->words.values, operands);

    /* Each call has words of its own, so that threads may run the program at different sizes. */
    Py_ssize_t length = self->code.count / 3, needed = self->words.count + length;
    int64_t on_stack[WORDS_ON_STACK], *words = needed <= WORDS_ON_STACK ? on_stack : PyMem_New(int64_t, needed);
    if (!words) return PyErr_NoMemory();
    int64_t *registers = words + self->words.count;
    PyObject *result;
    if (formulas_evaluate((const Instruction *)self->code.values, length, operands, registers)) {
        if (self->words.count) memcpy(words, self->words.values, self->words.count * sizeof(int64_t));
        for (Py_ssize_t i = 0; i < self->patches.count; i += 2)
            words[self->patches.values[i]] = registers[self->patches.values[i + 1]];
        result = run_with_words(self, words, operands);
    } else {
        result = Py_NewRef(Py_NotImplemented);
    }
    if (words != on_stack) PyMem_Free(words);
    return result;
}

static PyMemberDef members[] = {{"description", T_OBJECT, offsetof(Program, description), READONLY}, {NULL}};

PyTypeObject ProgramType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "kernelwise._kwnative.Program",
    .tp_doc = "Program(operand_count, constants, allocations, launches, results, scalar_results, formulas, tallies)",
    .tp_basicsize = sizeof(Program),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = program_new,
    .tp_members = members,
    .tp_dealloc = (destructor)program_dealloc,
    .tp_traverse = (traverseproc)program_traverse,
    .tp_vectorcall_offset = offsetof(Program, vectorcall),
    .tp_call = PyVectorcall_Call,
};
