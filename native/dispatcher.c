/* The call cache. A dispatcher is the callable behind one op or jit function: it looks the call's
 * key up among its entries and runs the entry with no Python in between. On a miss it asks its
 * Python subclass for an entry (_resolve), and hands over calls with operands that are not plain
 * arrays or numbers (_call_foreign), or for which one of its guards fails (_call_unguarded). The GIL guards the cache.
 *
 * An exact entry serves one key. A general entry serves every call of one kind, which is the key
 * without its sizes, for which its target's guards hold. */
#include "module.h"

/* The cache is set-associative, with each set in LRU order, which bounds it with no bookkeeping. */
#define SETS 128
#define WAYS 8
#define MAX_GENERAL 256
#define DEEPEST_JIT_CALL 10
#define OPERANDS_ON_STACK 16
/* Reading the clock costs about 50 ns, so short calls are timed only at intervals. */
#define TIMED_EVERY_NS 50000
#define MAX_UNTIMED 256

PyObject *overrides_variable;
int64_t cache_hits, cache_misses;
/* Entries from before the current epoch are dropped, but general ones only if they are older than theirs. */
static uint64_t current_epoch, general_epoch;
static PyObject *resolve_name, *foreign_name, *unguarded_name, *failed_name;

typedef struct {
    Py_ssize_t index;
    uint64_t alignment; /* the alignment that the plan was chosen for; 0 if any will do */
} Pick;

typedef struct {
    int64_t *totals; /* calls and elements, in a NumPy array */
    int64_t elements;
} Tally;

typedef struct {
    PyObject_HEAD
    PyObject *description; /* the constructor's arguments, which own the next two */
    PyObject *target, *review;
    Pick *picks;
    Tally *tallies;
    Py_ssize_t pick_count, tally_count;

    uint64_t hash, *words;
    Py_ssize_t word_count, size_count; /* the key's sizes follow its words */
    int general;
    bool choose_again; /* a review has asked for another entry for the call at hand */
    PyObject *objects;
    PyObject *guards; /* NULL, or a tuple of the `Reads` that it relies on */

    int64_t review_after, elapsed, fastest, untimed, stride; /* review_after 0: never */
} Entry;

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    Roles roles;
    uint64_t epoch;
    Entry **table;
    PyObject *general; /* a list of entries, the newest last */
    PyObject *guards;  /* NULL, or a tuple of the `Reads` that all entries rely on */
} Dispatcher;

int64_t *tally_parse(PyObject *tally, PyObject **amount) {
    PyArrayObject *totals;
    if (!PyArg_ParseTuple(tally, "O!O", &PyArray_Type, &totals, amount)) return NULL;
    if (PyArray_NBYTES(totals) >= 2 * (npy_intp)sizeof(int64_t)) return PyArray_DATA(totals);
    return (int64_t *)PyErr_Format(PyExc_ValueError, "a tally is two int64");
}

static int parse_entry(Entry *self, PyObject *args) {
    PyObject *picks, *alignments, *tallies;
    double review_after;
    if (!PyArg_ParseTuple(args, "OO!O!O!Od|p", &self->target, &PyTuple_Type, &picks, &PyTuple_Type, &alignments,
                          &PyTuple_Type, &tallies, &self->review, &review_after, &self->general))
        return -1;
    self->review_after = (int64_t)(review_after * 1e9);
    self->pick_count = PyTuple_GET_SIZE(picks);
    self->tally_count = PyTuple_GET_SIZE(tallies);
    self->picks = PyMem_Calloc(self->pick_count + 1, sizeof(Pick));
    self->tallies = PyMem_Calloc(self->tally_count + 1, sizeof(Tally));
    if (!self->picks || !self->tallies) return PyErr_NoMemory(), -1;
    for (Py_ssize_t i = 0; i < self->pick_count && !PyErr_Occurred(); i++) {
        self->picks[i].index = PyLong_AsSsize_t(PyTuple_GET_ITEM(picks, i));
        if (i < PyTuple_GET_SIZE(alignments))
            self->picks[i].alignment = PyLong_AsSize_t(PyTuple_GET_ITEM(alignments, i));
    }
    for (Py_ssize_t i = 0; i < self->tally_count && !PyErr_Occurred(); i++) {
        PyObject *elements;
        int64_t *totals = tally_parse(PyTuple_GET_ITEM(tallies, i), &elements);
        if (totals) self->tallies[i] = (Tally){totals, PyLong_AsLongLong(elements)};
    }
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *entry_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Entry *self = (Entry *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->description = Py_NewRef(args);
    self->stride = 1;
    self->fastest = INT64_MAX;
    if (parse_entry(self, args) < 0) Py_CLEAR(self);
    return (PyObject *)self;
}

static int entry_traverse(Entry *self, visitproc visit, void *arg) {
    Py_VISIT(self->description);
    Py_VISIT(self->objects);
    Py_VISIT(self->guards);
    return 0;
}

static void entry_dealloc(Entry *self) {
    PyObject_GC_UnTrack(self);
    PyMem_Free(self->picks);
    PyMem_Free(self->tallies);
    PyMem_Free(self->words);
    Py_XDECREF(self->description);
    Py_XDECREF(self->objects);
    Py_XDECREF(self->guards);
    Py_TYPE(self)->tp_free(self);
}

/* Accounts for a timed call. Once the entry has run for long enough, review(elapsed, fastest, *operands) may
 * spend some time on tuning, and returns the seconds until the next review. */
static int record_time(Entry *self, int64_t duration, PyObject **operands) {
    self->elapsed += duration * self->stride;
    if (duration < self->fastest) self->fastest = duration;
    self->stride = Py_MIN(TIMED_EVERY_NS / (duration + 1) + 1, MAX_UNTIMED);
    self->untimed = self->stride - 1;
    if (!self->review_after || self->elapsed < self->review_after) return 0;

    int64_t interval = self->review_after;
    self->review_after = 0; /* other threads go on calling, but do not review */
    PyObject *elapsed = PyFloat_FromDouble(self->elapsed * 1e-9);
    PyObject *fastest = PyFloat_FromDouble(self->fastest * 1e-9);
    operands[-2] = elapsed, operands[-1] = fastest;
    PyObject *answer =
        elapsed && fastest ? PyObject_Vectorcall(self->review, operands - 2, self->pick_count + 2, NULL) : NULL;
    Py_XDECREF(elapsed);
    Py_XDECREF(fastest);
    self->choose_again = answer == Py_None;
    self->review_after = answer && answer != Py_None ? (int64_t)(PyFloat_AsDouble(answer) * 1e9) : interval;
    self->elapsed = 0;
    self->fastest = INT64_MAX;
    Py_XDECREF(answer);
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *entry_run(Entry *self, PyObject *const *args) {
    PyObject *on_stack[OPERANDS_ON_STACK + 2];
    PyObject **buffer = self->pick_count <= OPERANDS_ON_STACK ? on_stack : PyMem_New(PyObject *, self->pick_count + 2);
    if (!buffer) return PyErr_NoMemory();
    PyObject **operands = buffer + 2; /* room for the review's first arguments */
    for (Py_ssize_t i = 0; i < self->pick_count; i++) operands[i] = args[self->picks[i].index];

    bool timed = self->review_after && self->untimed-- <= 0;
    int64_t start = timed ? now_ns() : 0;
    PyObject *result = Py_IS_TYPE(self->target, &ProgramType)
                           ? program_run(self->target, operands, self->pick_count)
                           : PyObject_Vectorcall(self->target, operands, self->pick_count, NULL);
    bool served = result && result != Py_NotImplemented;
    for (Py_ssize_t i = 0; served && i < self->tally_count; i++) {
        self->tallies[i].totals[0]++;
        self->tallies[i].totals[1] += self->tallies[i].elements;
    }
    if (served && timed && record_time(self, now_ns() - start, operands) < 0) Py_CLEAR(result);
    if (buffer != on_stack) PyMem_Free(buffer);
    return result;
}

static int guards_hold(PyObject *guards) {
    if (!guards) return 1;
    Py_INCREF(guards);
    int hold = PyTuple_Check(guards);
    for (Py_ssize_t i = 0; hold > 0 && i < PyTuple_GET_SIZE(guards); i++) {
        PyObject *reads = PyTuple_GET_ITEM(guards, i);
        hold = Py_IS_TYPE(reads, &ReadsType) ? reads_hold((Reads *)reads) : 0;
    }
    Py_DECREF(guards);
    return hold;
}

/* Returns 1 for a match, 0 for none, or -1 with an exception. Comparing objects can run any Python code. */
static int entry_matches(Entry *self, const CallKey *key, PyObject *const *args) {
    if (self->word_count != key->word_count || memcmp(self->words, key->words, key->word_count * sizeof(uint64_t)) ||
        PyTuple_GET_SIZE(self->objects) != key->object_count)
        return 0;
    if (!self->general && (self->size_count != key->size_count ||
                           memcmp(self->words + key->word_count, key->sizes, key->size_count * sizeof(uint64_t))))
        return 0;
    for (const Pick *pick = self->picks; pick < self->picks + self->pick_count; pick++)
        if (pick->alignment && PyArray_Check(args[pick->index]) &&
            array_alignment((PyArrayObject *)args[pick->index]) != pick->alignment)
            return 0;
    for (Py_ssize_t i = 0; i < key->object_count; i++) {
        int equal = PyObject_RichCompareBool(PyTuple_GET_ITEM(self->objects, i), key->objects[i], Py_EQ);
        if (equal <= 0) return equal;
    }
    return guards_hold(self->guards);
}

static Entry **set_of(Dispatcher *self, uint64_t hash) { return &self->table[(hash >> 40) % SETS * WAYS]; }

static Entry *find(Dispatcher *self, const CallKey *key, PyObject *const *args) {
    Entry **set = set_of(self, key->hash);
    for (int way = 0; way < WAYS; way++) {
        Entry *entry = set[way];
        if (!entry || entry->hash != key->hash) continue;
        Py_INCREF(entry);
        int matches = entry_matches(entry, key, args);
        if (matches > 0) {
            if (way && set[way] == entry) {
                memmove(set + 1, set, way * sizeof(Entry *));
                set[0] = entry;
            }
            return entry;
        }
        Py_DECREF(entry);
        if (matches < 0) break;
    }
    return NULL;
}

/* The newest general entry before position `*end` that is of the call's kind. Its position becomes `*end`. */
static Entry *find_general(Dispatcher *self, const CallKey *key, PyObject *const *args, Py_ssize_t *end) {
    while (!PyErr_Occurred() && (*end = Py_MIN(*end, PyList_GET_SIZE(self->general)) - 1) >= 0) {
        Entry *entry = (Entry *)PyList_GET_ITEM(self->general, *end);
        if (entry->hash != key->kind_hash) continue;
        Py_INCREF(entry);
        if (entry_matches(entry, key, args) > 0) return entry;
        Py_DECREF(entry);
    }
    return NULL;
}

static int insert(Dispatcher *self, Entry *entry, const CallKey *key) {
    if (entry->words) return PyErr_Format(PyExc_ValueError, "an entry serves one key"), -1;
    if (!(entry->words = PyMem_New(uint64_t, key->word_count + key->size_count))) return PyErr_NoMemory(), -1;
    if (!(entry->objects = PyTuple_New(key->object_count))) return -1;
    for (Py_ssize_t i = 0; i < key->object_count; i++) PyTuple_SET_ITEM(entry->objects, i, Py_NewRef(key->objects[i]));
    memcpy(entry->words, key->words, key->word_count * sizeof(uint64_t));
    memcpy(entry->words + key->word_count, key->sizes, key->size_count * sizeof(uint64_t));
    entry->word_count = key->word_count, entry->size_count = key->size_count;
    entry->hash = entry->general ? key->kind_hash : key->hash;
    if (entry->general) {
        if (PyList_GET_SIZE(self->general) == MAX_GENERAL && PySequence_DelItem(self->general, 0) < 0) return -1;
        return PyList_Append(self->general, (PyObject *)entry);
    }
    Entry **set = set_of(self, key->hash);
    Entry *evicted = set[WAYS - 1];
    memmove(set + 1, set, (WAYS - 1) * sizeof(Entry *));
    set[0] = (Entry *)Py_NewRef(entry);
    Py_XDECREF(evicted);
    return 0;
}

static void clear_exact(Dispatcher *self) {
    for (int i = 0; self->table && i < SETS * WAYS; i++) Py_CLEAR(self->table[i]);
}

static int clear_entries(Dispatcher *self) {
    clear_exact(self);
    return self->general ? PyList_SetSlice(self->general, 0, PY_SSIZE_T_MAX, NULL) : 0;
}

static int dispatcher_clear(Dispatcher *self) {
    Py_CLEAR(self->guards);
    return clear_entries(self);
}

/* Calls self.<method>(all the arguments' values, the names of the keyword arguments). */
static PyObject *ask_python(Dispatcher *self, PyObject *method, PyObject *const *args, Py_ssize_t count,
                            PyObject *keywords) {
    PyObject *values = PyTuple_New(count);
    PyObject *names = keywords ? Py_NewRef(keywords) : PyTuple_New(0);
    PyObject *answer = NULL;
    if (values && names) {
        for (Py_ssize_t i = 0; i < count; i++) PyTuple_SET_ITEM(values, i, Py_NewRef(args[i]));
        answer = PyObject_CallMethodObjArgs((PyObject *)self, method, values, names, NULL);
    }
    Py_XDECREF(values);
    Py_XDECREF(names);
    return answer;
}

static Entry *resolve(Dispatcher *self, const CallKey *key, PyObject *const *args, Py_ssize_t count,
                      PyObject *keywords) {
    uint64_t epoch = current_epoch;
    cache_misses++;
    Entry *entry = (Entry *)ask_python(self, resolve_name, args, count, keywords);
    if (!entry) return NULL;
    bool valid = Py_IS_TYPE(entry, &EntryType);
    for (Py_ssize_t i = 0; valid && i < entry->pick_count; i++) valid = (size_t)entry->picks[i].index < (size_t)count;
    if (!valid) PyErr_SetString(PyExc_TypeError, "_resolve must return an Entry for this call");
    /* If the registry or the settings changed meanwhile, the entry serves this call alone. */
    if (!valid || (key && epoch == current_epoch && insert(self, entry, key) < 0)) Py_CLEAR(entry);
    return entry;
}

static PyObject *run_and_release(Dispatcher *self, Entry *entry, const CallKey *key, PyObject *const *args,
                                 Py_ssize_t count, PyObject *keywords) {
    PyObject *result = entry_run(entry, args);
    if (result && entry->choose_again) {
        entry->choose_again = false;
        Py_XDECREF(resolve(self, key, args, count, keywords));
        /* The call has succeeded, and the entry that served it can serve the next one too. */
        if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
        if (PyErr_Occurred()) Py_CLEAR(result);
    }
    Py_DECREF(entry);
    return result;
}

/* `key` is NULL for a call that cannot be cached. */
static PyObject *serve(Dispatcher *self, const CallKey *key, PyObject *const *args, Py_ssize_t count,
                       PyObject *keywords) {
    Entry *entry = key ? find(self, key, args) : NULL;
    Py_ssize_t end = PY_SSIZE_T_MAX;
    while (key && (entry || (entry = find_general(self, key, args, &end)))) {
        bool general = entry->general;
        PyObject *result = run_and_release(self, entry, key, args, count, keywords);
        if (!general || result != Py_NotImplemented) return cache_hits++, result;
        Py_DECREF(result);
        entry = NULL;
    }
    entry = PyErr_Occurred() ? NULL : resolve(self, key, args, count, keywords);
    return entry ? run_and_release(self, entry, key, args, count, keywords) : NULL;
}

/* A jit function may have another way to serve a call that has failed. Its method sees the error as one being handled. */
static PyObject *recover(Dispatcher *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    if (!PyErr_ExceptionMatches(PyExc_RuntimeError)) return NULL;
    PyObject *type, *error, *traceback, *before = PyErr_GetHandledException();
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    PyErr_SetHandledException(error);
    PyObject *result = ask_python(self, failed_name, args, count, keywords);
    PyErr_SetHandledException(before);
    Py_XDECREF(type), Py_XDECREF(error), Py_XDECREF(traceback), Py_XDECREF(before);
    return result;
}

static Py_NO_INLINE PyObject *call_by_key(Dispatcher *self, PyObject *const *args, size_t flags, PyObject *keywords) {
    Py_ssize_t positional = PyVectorcall_NARGS(flags);
    Py_ssize_t count = positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    if (!self->table) return PyErr_Format(PyExc_TypeError, "the dispatcher was not initialised");
    int hold = guards_hold(self->guards);
    if (hold <= 0) return hold ? NULL : ask_python(self, unguarded_name, args, count, keywords);
    while (self->epoch != current_epoch) {
        uint64_t epoch = current_epoch;
        if (self->epoch < general_epoch)
            clear_entries(self);
        else
            clear_exact(self);
        self->epoch = epoch;
    }
    PyObject *overrides;
    if (PyContextVar_Get(overrides_variable, Py_None, &overrides) < 0) return NULL;
    CallKey key;
    KeyOutcome outcome = call_key_build(&key, &self->roles, args, positional, keywords, overrides);
    Py_DECREF(overrides);

    PyObject *result = NULL;
    if (outcome == KEY_FOREIGN)
        result = ask_python(self, foreign_name, args, count, keywords);
    else if (outcome != KEY_FAILED)
        result = serve(self, outcome == KEY_BUILT ? &key : NULL, args, count, keywords);
    call_key_release(&key);
    return result || !self->guards ? result : recover(self, args, count, keywords);
}

/* Each call has a key on the C stack, and takes several of Python's frames. So deep recursion goes on as written. */
static PyObject *dispatcher_call(PyObject *callable, PyObject *const *args, size_t flags, PyObject *keywords) {
    static _Thread_local int depth;
    Dispatcher *self = (Dispatcher *)callable;
    if (!self->guards) return call_by_key(self, args, flags, keywords);
    PyObject *result;
    if (depth < DEEPEST_JIT_CALL) {
        depth++;
        result = call_by_key(self, args, flags, keywords);
        depth--;
    } else {
        PyObject *plain = PyObject_GetAttrString(callable, "plain_function");
        result = plain ? PyObject_Vectorcall(plain, args, flags, keywords) : NULL;
        Py_XDECREF(plain);
    }
    return result;
}

static PyObject *dispatcher_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    /* Before Python 3.12 a subclass written in Python does not inherit vectorcall. */
    if (type->tp_call == PyVectorcall_Call) type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
    Dispatcher *self = (Dispatcher *)type->tp_alloc(type, 0);
    if (self) self->vectorcall = dispatcher_call;
    return (PyObject *)self;
}

static int dispatcher_configure(Dispatcher *self, PyObject *args, PyObject *kwargs) {
    PyObject *names;
    if (self->table) return PyErr_Format(PyExc_TypeError, "the dispatcher is already initialised"), -1;
    if (!PyArg_ParseTuple(args, "nO!ni", &self->roles.operand_positions, &PyTuple_Type, &names,
                          &self->roles.out_position, &self->roles.run_time))
        return -1;
    Py_XSETREF(self->roles.operand_names, Py_NewRef(names));
    if (!(self->general = PyList_New(0))) return -1;
    return (self->table = PyMem_Calloc(SETS * WAYS, sizeof(Entry *))) ? 0 : (PyErr_NoMemory(), -1);
}

static int dispatcher_traverse(Dispatcher *self, visitproc visit, void *arg) {
    for (int i = 0; self->table && i < SETS * WAYS; i++) Py_VISIT(self->table[i]);
    Py_VISIT(self->general);
    Py_VISIT(self->guards);
    return 0;
}

static void dispatcher_dealloc(Dispatcher *self) {
    PyObject_GC_UnTrack(self);
    dispatcher_clear(self);
    PyMem_Free(self->table);
    Py_XDECREF(self->general);
    Py_XDECREF(self->roles.operand_names);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *dispatcher_entry_count(Dispatcher *self, PyObject *unused) {
    long count = self->table && self->epoch >= general_epoch ? PyList_GET_SIZE(self->general) : 0;
    for (int i = 0; self->table && self->epoch == current_epoch && i < SETS * WAYS; i++)
        count += self->table[i] != NULL;
    return PyLong_FromLong(count);
}

/* Builds the key of (values, names), which is how Python's methods get a call. It must be released. */
static KeyOutcome key_of_call(Dispatcher *self, PyObject *args, PyObject *overrides, CallKey *key) {
    PyObject *values, *names;
    key->object_count = 0;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &values, &PyTuple_Type, &names)) return KEY_FAILED;
    Py_ssize_t positional = PyTuple_GET_SIZE(values) - PyTuple_GET_SIZE(names);
    if (!self->table || positional < 0) return PyErr_Format(PyExc_ValueError, "that is not a call"), KEY_FAILED;
    return call_key_build(key, &self->roles, PySequence_Fast_ITEMS(values), positional, names, overrides);
}

static PyObject *dispatcher_kind(Dispatcher *self, PyObject *args) {
    PyObject *overrides;
    if (PyContextVar_Get(overrides_variable, Py_None, &overrides) < 0) return NULL;
    CallKey key;
    KeyOutcome outcome = key_of_call(self, args, overrides, &key);
    call_key_release(&key);
    Py_DECREF(overrides);
    if (outcome == KEY_FAILED) return NULL;
    return outcome == KEY_BUILT ? PyLong_FromUnsignedLongLong(key.kind_hash) : Py_NewRef(Py_None);
}

static PyObject *dispatcher_portable_key(Dispatcher *self, PyObject *args) {
    CallKey key;
    KeyOutcome outcome = key_of_call(self, args, NULL, &key);
    PyObject *objects = outcome == KEY_BUILT ? PyTuple_New(key.object_count) : NULL;
    for (Py_ssize_t i = 0; objects && i < key.object_count; i++) PyTuple_SET_ITEM(objects, i, Py_NewRef(key.objects[i]));
    call_key_release(&key);
    if (!objects) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    return Py_BuildValue("y#y#N", key.words, key.word_count * sizeof(uint64_t), key.sizes,
                         key.size_count * sizeof(uint64_t), objects);
}

PyObject *dispatcher_invalidate(PyObject *module, PyObject *args) {
    int keep_general = 0;
    if (!PyArg_ParseTuple(args, "|p", &keep_general)) return NULL;
    current_epoch++;
    if (!keep_general) general_epoch = current_epoch;
    Py_RETURN_NONE;
}

int dispatcher_init(void) {
    resolve_name = PyUnicode_InternFromString("_resolve");
    foreign_name = PyUnicode_InternFromString("_call_foreign");
    unguarded_name = PyUnicode_InternFromString("_call_unguarded");
    failed_name = PyUnicode_InternFromString("_call_failed");
    overrides_variable = PyContextVar_New("kernelwise.config", Py_None);
    return resolve_name && foreign_name && unguarded_name && failed_name && overrides_variable ? 0 : -1;
}

static PyMemberDef entry_members[] = {
    {"description", T_OBJECT, offsetof(Entry, description), READONLY},
    {"guards", T_OBJECT, offsetof(Entry, guards)},
    {NULL},
};

PyTypeObject EntryType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "kernelwise._kwnative.Entry",
    .tp_doc = "Entry(target, picks, alignments, tallies, review, review_after, general)",
    .tp_basicsize = sizeof(Entry),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = entry_new,
    .tp_members = entry_members,
    .tp_dealloc = (destructor)entry_dealloc,
    .tp_traverse = (traverseproc)entry_traverse,
};

static PyMemberDef dispatcher_members[] = {{"_guards", T_OBJECT, offsetof(Dispatcher, guards)}, {NULL}};

static PyMethodDef dispatcher_methods[] = {
    {"_entry_count", (PyCFunction)dispatcher_entry_count, METH_NOARGS, "How many calls are cached."},
    {"_kind", (PyCFunction)dispatcher_kind, METH_VARARGS, "A hash of all that a call has but its sizes."},
    {"_portable_key", (PyCFunction)dispatcher_portable_key, METH_VARARGS, "A call's kind, sizes and objects."},
    {NULL},
};

PyTypeObject DispatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "kernelwise._kwnative.Dispatcher",
    .tp_doc = "Dispatcher(operand_positions, operand_names, out_position, run_time)",
    .tp_basicsize = sizeof(Dispatcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = dispatcher_new,
    .tp_init = (initproc)dispatcher_configure,
    .tp_dealloc = (destructor)dispatcher_dealloc,
    .tp_traverse = (traverseproc)dispatcher_traverse,
    .tp_clear = (inquiry)dispatcher_clear,
    .tp_methods = dispatcher_methods,
    .tp_members = dispatcher_members,
    .tp_vectorcall_offset = offsetof(Dispatcher, vectorcall),
    .tp_call = PyVectorcall_Call,
};
