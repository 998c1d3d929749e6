/* The guards on what a jit function has read: its variables, globals, attributes and items. Each read starts from
 * an earlier one, and has a check. Numbers and arrays are also copied into words, for a compiled loop.
 * runtime/reads.py documents the tuples that are parsed here. */
#include "module.h"

enum { KNOWN, VARIABLE, ITEM, ATTRIBUTE, LENGTH, KEYS, CONTEXT };
enum { IDENTICAL, EQUAL, TYPE, NUMBER, ARRAY };

#define VALUES_ON_STACK 64

struct Read {
    int source, check, rank, writeable;
    Py_ssize_t parent;
    PyObject *key, *expected;
};

static int parse_read(Reads *self, PyObject *description, Read *read) {
    if (!PyArg_ParseTuple(description, "inOiO", &read->source, &read->parent, &read->key, &read->check, &read->expected))
        return -1;
    if ((size_t)read->parent >= (size_t)(read - self->reads) && read->source >= ITEM && read->source <= KEYS)
        return PyErr_Format(PyExc_ValueError, "a read must start from an earlier one"), -1;
    if (read->check == ARRAY &&
        !PyArg_ParseTuple(read->expected, "O!ip", &PyArrayDescr_Type, &read->expected, &read->rank, &read->writeable))
        return -1;
    self->word_count += read->check == ARRAY ? 1 + 2 * read->rank : read->check == NUMBER ? 2 : 0;
    return 0;
}

static PyObject *reads_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *description;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &description)) return NULL;
    Reads *self = (Reads *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->description = Py_NewRef(description);
    self->count = PyTuple_GET_SIZE(description);
    if (!(self->reads = PyMem_Calloc(self->count + 1, sizeof(Read)))) PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < self->count && !PyErr_Occurred(); i++)
        parse_read(self, PyTuple_GET_ITEM(description, i), &self->reads[i]);
    if (PyErr_Occurred()) Py_CLEAR(self);
    return (PyObject *)self;
}

/* What cannot be read is NotImplemented, so that a guard can expect its absence. */
static PyObject *fetch(const Read *read, PyObject *const *values, PyObject *frame) {
    PyObject *value = NULL, *parent = read->source >= ITEM && read->source <= KEYS ? values[read->parent] : NULL;
    switch (read->source) {
    case KNOWN: return Py_NewRef(read->key);
    case VARIABLE:
        value = frame ? PyDict_GetItemWithError(frame, read->key) : NULL;
        value = value && PyCell_Check(value) ? PyCell_Get(value) : NULL;
        break;
    case ITEM:
        value = PyDict_Check(parent) ? Py_XNewRef(PyDict_GetItemWithError(parent, read->key))
                                     : PyObject_GetItem(parent, read->key);
        break;
    case ATTRIBUTE: value = PyObject_GetAttr(parent, read->key); break;
    case LENGTH: value = PyLong_FromSsize_t(PyObject_Length(parent)); break;
    case KEYS: value = PySequence_Tuple(parent); break;
    case CONTEXT: PyContextVar_Get(read->key, NULL, &value); break;
    }
    PyErr_Clear();
    return value ? value : Py_NewRef(Py_NotImplemented);
}

static bool is_equal(PyObject *value, PyObject *expected) {
    if (!Py_IS_TYPE(value, Py_TYPE(expected))) return false;
    if (PyFloat_Check(value)) {
        double both[] = {PyFloat_AS_DOUBLE(value), PyFloat_AS_DOUBLE(expected)};
        return !memcmp(both, both + 1, sizeof(double));
    }
    int equal = PyObject_RichCompareBool(value, expected, Py_EQ);
    if (equal < 0) PyErr_Clear();
    return equal > 0;
}

static bool take_number(PyObject *value, int64_t *words) {
    int overflow = 0;
    if (PyArray_IsScalar(value, Generic)) {
        PyArray_ScalarAsCtype(value, words);
    } else if (PyLong_Check(value)) {
        *words = PyLong_AsLongLongAndOverflow(value, &overflow);
    } else {
        Py_complex number = PyFloat_Check(value) ? (Py_complex){PyFloat_AS_DOUBLE(value)} : PyComplex_AsCComplex(value);
        memcpy(words, &number, sizeof number);
    }
    return !overflow;
}

static bool take_array(const Read *read, PyObject *value, int64_t *words) {
    PyArrayObject *array = (PyArrayObject *)value;
    if (!PyArray_CheckExact(value) || PyArray_NDIM(array) != read->rank ||
        !PyArray_ISWRITEABLE(array) != !read->writeable ||
        !PyArray_EquivTypes(PyArray_DESCR(array), (PyArray_Descr *)read->expected))
        return false;
    *words++ = (int64_t)PyArray_BYTES(array);
    for (int axis = 0; axis < read->rank; axis++)
        words[axis] = PyArray_DIM(array, axis), words[read->rank + axis] = PyArray_STRIDE(array, axis);
    return true;
}

bool reads_take(const Reads *self, PyObject *frame, PyObject **values, int64_t *words) {
    for (Py_ssize_t i = 0; i < self->count; i++) {
        const Read *read = &self->reads[i];
        PyObject *value = values[i] = fetch(read, values, frame);
        bool holds = (PyObject *)Py_TYPE(value) == read->expected;
        if (read->check <= EQUAL)
            holds = value == read->expected || (read->check == EQUAL && is_equal(value, read->expected));
        if (read->check == NUMBER) holds = holds && take_number(value, words), words += 2;
        if (read->check == ARRAY) holds = take_array(read, value, words), words += 1 + 2 * read->rank;
        if (holds) continue;
        for (; i >= 0; i--) Py_CLEAR(values[i]);
        return false;
    }
    return true;
}

int reads_hold(const Reads *self) {
    PyObject *on_stack[VALUES_ON_STACK];
    if (self->word_count) return PyErr_Format(PyExc_ValueError, "these reads need words"), -1;
    PyObject **values = self->count <= VALUES_ON_STACK ? on_stack : PyMem_New(PyObject *, self->count);
    if (!values) return PyErr_NoMemory(), -1;
    bool hold = reads_take(self, NULL, values, NULL);
    for (Py_ssize_t i = 0; hold && i < self->count; i++) Py_DECREF(values[i]);
    if (values != on_stack) PyMem_Free(values);
    return hold;
}

static PyObject *reads_call(Reads *self, PyObject *args, PyObject *kwargs) {
    PyObject *frame = NULL;
    if (!PyArg_ParseTuple(args, "|O!", &PyDict_Type, &frame)) return NULL;
    int64_t *words = PyMem_New(int64_t, self->word_count + 1);
    PyObject *values = words ? PyList_New(self->count) : PyErr_NoMemory();
    if (values && !reads_take(self, frame, PySequence_Fast_ITEMS(values), words)) Py_SETREF(values, Py_NewRef(Py_None));
    PyMem_Free(words);
    return values;
}

static int reads_traverse(Reads *self, visitproc visit, void *arg) {
    Py_VISIT(self->description);
    return 0;
}

static void reads_dealloc(Reads *self) {
    PyObject_GC_UnTrack(self);
    PyMem_Free(self->reads);
    Py_XDECREF(self->description);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject ReadsType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "kernelwise._kwnative.Reads",
    .tp_doc = "Reads(reads)",
    .tp_basicsize = sizeof(Reads),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = reads_new,
    .tp_dealloc = (destructor)reads_dealloc,
    .tp_traverse = (traverseproc)reads_traverse,
    .tp_call = (ternaryfunc)reads_call,
};
