/* The call cache's keys. Two calls have the same key only if one plan serves both. An array's key is its
 * dtype, shape, strides, aligned and writeable flags, and overlap with out=, but never its address. A Python
 * float operand is keyed only as a float, and an int by which integer types can hold it, so new values reuse
 * the plan. Options are keyed by type and value. */
#include "module.h"

enum { NONE = 1, YES, NO, FLOAT, ANY_BOOL, INT_RANGE, ANY_FLOAT, ARRAY, SCALAR, TUPLE, LIST, OBJECT, KEYED, ANY_INT };
enum { DISJOINT, SAME_START, OVERLAPPING };

#define MAX_NESTING 16

static PyObject *out_name, *key_name, *shape_name, *strides_name;
static PyTypeObject *keyed_type; /* the type of arrays on another device, whose kind is their `key` */

typedef struct {
    CallKey *key;
    bool uncacheable;
    bool portable; /* no word may differ between processes */
} Builder;

static inline uint64_t mix(uint64_t hash, uint64_t word) {
    return ((hash << 5 | hash >> 59) ^ word) * 0x9E3779B97F4A7C15u;
}

static inline void add_word(Builder *builder, uint64_t word) {
    CallKey *key = builder->key;
    if (key->word_count == MAX_KEY_WORDS) {
        builder->uncacheable = true;
        return;
    }
    key->words[key->word_count++] = word;
    key->kind_hash = mix(key->kind_hash, word);
}

static inline void add_size(Builder *builder, uint64_t size) {
    CallKey *key = builder->key;
    if (key->size_count == MAX_KEY_SIZES) {
        builder->uncacheable = true;
        return;
    }
    key->sizes[key->size_count++] = size;
    key->hash = mix(key->hash, size);
}

static int add_object(Builder *builder, PyObject *object) {
    CallKey *key = builder->key;
    Py_hash_t hash = PyObject_Hash(object);
    if (hash == -1) {
        if (!PyErr_ExceptionMatches(PyExc_TypeError)) return -1;
        PyErr_Clear();
    }
    if (hash == -1 || key->object_count == MAX_KEY_OBJECTS) {
        builder->uncacheable = true;
        return 0;
    }
    key->objects[key->object_count++] = Py_NewRef(object);
    add_word(builder, OBJECT);
    if (builder->portable) return 0;
    add_word(builder, (uint64_t)hash);
    add_word(builder, (uintptr_t)Py_TYPE(object));
    return 0;
}

static int add_option(Builder *builder, PyObject *value, int nesting) {
    if (value == Py_None || PyBool_Check(value)) {
        add_word(builder, value == Py_None ? NONE : value == Py_True ? YES : NO);
        return 0;
    }
    if (PyFloat_CheckExact(value)) {
        union { double real; uint64_t bits; } number = {PyFloat_AS_DOUBLE(value)};
        add_word(builder, FLOAT);
        add_word(builder, number.bits);
        return 0;
    }
    if (PyTuple_Check(value) || PyList_CheckExact(value)) {
        builder->uncacheable |= nesting == MAX_NESTING;
        add_word(builder, (PyList_CheckExact(value) ? LIST : TUPLE) | Py_SIZE(value) << 8);
        for (Py_ssize_t i = 0; i < Py_SIZE(value) && !builder->uncacheable; i++) {
            PyObject *item = Py_NewRef(PySequence_Fast_GET_ITEM(value, i));
            int status = add_option(builder, item, nesting + 1);
            Py_DECREF(item);
            if (status < 0) return -1;
        }
        if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) return 0;
    } else if (PyFloat_Check(value) || PyComplex_Check(value) ||
               (PyArray_IsScalar(value, Generic) && !PyArray_IsScalar(value, Integer))) {
        PyObject *text = PyObject_Repr(value); /* tells 0.0 from -0.0, which are equal */
        int status = text ? add_object(builder, text) : -1;
        Py_XDECREF(text);
        if (status < 0) return -1;
    }
    return add_object(builder, value);
}

static int add_dtype(Builder *builder, PyArray_Descr *dtype) {
    if (!PyTypeNum_ISNUMBER(dtype->type_num)) return add_object(builder, (PyObject *)dtype);
    add_word(builder, dtype->type_num << 1 | PyArray_ISNBO(dtype->byteorder));
    return 0;
}

void array_span(PyArrayObject *array, char **low, char **high) {
    *low = PyArray_BYTES(array);
    *high = *low + PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        npy_intp reach = (PyArray_DIM(array, axis) - 1) * PyArray_STRIDE(array, axis);
        *(reach < 0 ? low : high) += reach;
    }
    if (PyArray_SIZE(array) == 0) *low = *high = NULL;
}

static int overlap(PyArrayObject *a, PyArrayObject *b) {
    char *a_low, *a_high, *b_low, *b_high;
    array_span(a, &a_low, &a_high);
    array_span(b, &b_low, &b_high);
    if (a_high <= b_low || b_high <= a_low) return DISJOINT;
    return PyArray_BYTES(a) == PyArray_BYTES(b) ? SAME_START : OVERLAPPING;
}

static int add_array(Builder *builder, PyArrayObject *array, PyArrayObject *out) {
    int rank = PyArray_NDIM(array);
    uint64_t flags = PyArray_FLAGS(array) & (NPY_ARRAY_ALIGNED | NPY_ARRAY_WRITEABLE);
    add_word(builder, ARRAY | rank << 8 | (out ? overlap(array, out) : DISJOINT) << 16 | flags << 24);
    for (int axis = 0; axis < rank; axis++) {
        add_size(builder, PyArray_DIM(array, axis));
        add_size(builder, PyArray_STRIDE(array, axis));
    }
    return add_dtype(builder, PyArray_DESCR(array));
}

bool array_size(PyObject *array, bool stride, int64_t axis, int64_t *result) {
    if (PyArray_Check(array)) {
        PyArrayObject *own = (PyArrayObject *)array;
        if ((uint64_t)axis >= (uint64_t)PyArray_NDIM(own)) return false;
        *result = (stride ? PyArray_STRIDES(own) : PyArray_DIMS(own))[axis];
        return true;
    }
    if (!Py_IS_TYPE(array, keyed_type)) return false;
    PyObject *sizes = PyObject_GetAttr(array, stride ? strides_name : shape_name);
    bool found = sizes && PyTuple_Check(sizes) && (uint64_t)axis < (uint64_t)PyTuple_GET_SIZE(sizes);
    if (found) *result = PyLong_AsLongLong(PyTuple_GET_ITEM(sizes, axis));
    Py_XDECREF(sizes);
    if (!PyErr_Occurred()) return found;
    PyErr_Clear();
    return false;
}

static int add_device_array(Builder *builder, PyObject *array) {
    int64_t rank = 0, size;
    for (; array_size(array, false, rank, &size); rank++) {
        add_size(builder, size);
        builder->uncacheable |= !array_size(array, true, rank, &size);
        add_size(builder, size);
    }
    add_word(builder, KEYED | rank << 8);
    PyObject *key = PyObject_GetAttr(array, key_name);
    int status = key ? add_object(builder, key) : -1;
    Py_XDECREF(key);
    return status;
}

/* Classifies an int, so that ints of one class fit the same integer types. */
static uint64_t integer_range(PyObject *value) {
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow < 0) return 32;
    if (overflow > 0) {
        PyLong_AsUnsignedLongLong(value);
        if (!PyErr_Occurred()) return 33;
        PyErr_Clear();
        return 34;
    }
    uint64_t size = number < 0 ? ~number : number;
    uint64_t range = (size >> 7 != 0) + (size >> 8 != 0) + (size >> 15 != 0) + (size >> 16 != 0) +
                     (size >> 31 != 0) + (size >> 32 != 0);
    return range << 1 | (number < 0);
}

/* Whether the value is certainly no array. Others go to Python, which knows the array protocols. */
static bool is_signature(PyObject *value) {
    if (value == Py_None || PyLong_Check(value) || PyUnicode_Check(value) || PyTuple_Check(value) ||
        PyType_Check(value) || PyArray_DescrCheck(value))
        return true;
    return !PyList_Check(value) && !PyFloat_Check(value) && !PyObject_HasAttrString(value, "__array__") &&
           !PyObject_HasAttrString(value, "__dlpack__");
}

static bool is_int64(PyObject *value) {
    int overflow = 1;
    if (PyLong_CheckExact(value)) PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow;
}

static KeyOutcome add_operand(Builder *builder, PyObject *value, PyArrayObject *out, int run_time) {
    int status = 0;
    if (PyArray_CheckExact(value)) {
        status = add_array(builder, (PyArrayObject *)value, out);
    } else if (Py_IS_TYPE(value, keyed_type)) {
        status = add_device_array(builder, value);
    } else if (run_time == VARY_NOTHING) {
        bool scalar = PyArray_IsScalar(value, Generic) || PyFloat_Check(value);
        if (!scalar && !PyList_Check(value) && !is_signature(value)) return KEY_FOREIGN;
        status = add_option(builder, value, 0);
    } else if (PyFloat_CheckExact(value)) {
        add_word(builder, ANY_FLOAT);
    } else if (value == Py_None) {
        add_word(builder, NONE);
    } else if (PyArray_IsScalar(value, Generic)) {
        PyArray_Descr *dtype = PyArray_DescrFromScalar(value);
        add_word(builder, SCALAR);
        status = dtype ? add_dtype(builder, dtype) : -1;
        Py_XDECREF(dtype);
    } else if (run_time == VARY_FLOATS && is_int64(value)) {
        add_word(builder, ANY_INT);
        add_size(builder, PyLong_AsLongLong(value));
    } else if (run_time == VARY_FLOATS) {
        if (!is_signature(value)) return KEY_FOREIGN;
        status = add_option(builder, value, 0);
    } else if (PyBool_Check(value)) {
        add_word(builder, ANY_BOOL);
    } else if (PyLong_CheckExact(value)) {
        add_word(builder, INT_RANGE | integer_range(value) << 8);
    } else {
        return KEY_FOREIGN;
    }
    return status < 0 ? KEY_FAILED : KEY_BUILT;
}

static bool same_name(PyObject *a, PyObject *b) { return a == b || PyUnicode_Compare(a, b) == 0; }

static bool is_operand(const Roles *roles, Py_ssize_t index, PyObject *name) {
    if (roles->operand_positions < 0) return true;
    if (!name) return index < roles->operand_positions;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(roles->operand_names); i++)
        if (same_name(name, PyTuple_GET_ITEM(roles->operand_names, i))) return true;
    return false;
}

KeyOutcome call_key_build(CallKey *key, const Roles *roles, PyObject *const *args, Py_ssize_t positional,
                          PyObject *keywords, PyObject *overrides) {
    Py_ssize_t count = positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    Builder builder = {key, false, !overrides};
    key->word_count = key->size_count = key->object_count = 0;
    key->kind_hash = key->hash = 0;
    add_word(&builder, positional | count << 32);
    if (overrides && overrides != Py_None && add_object(&builder, overrides) < 0) return KEY_FAILED;

    Py_ssize_t out_index = roles->out_position < positional ? roles->out_position : -1;
    for (Py_ssize_t i = positional; i < count; i++) {
        PyObject *name = PyTuple_GET_ITEM(keywords, i - positional);
        if (add_object(&builder, name) < 0) return KEY_FAILED;
        if (same_name(name, out_name)) out_index = i;
    }
    PyObject *out = out_index < 0 || args[out_index] == Py_None ? NULL : args[out_index];
    if (out && !PyArray_CheckExact(out)) {
        if (!Py_IS_TYPE(out, keyed_type)) return KEY_FOREIGN;
        out = NULL; /* a device array's own key records its overlap with out */
    }

    for (Py_ssize_t i = 0; i < count; i++) {
        if (i == out_index ||
            is_operand(roles, i, i < positional ? NULL : PyTuple_GET_ITEM(keywords, i - positional))) {
            KeyOutcome outcome =
                add_operand(&builder, args[i], i == out_index ? NULL : (PyArrayObject *)out, roles->run_time);
            if (outcome != KEY_BUILT) return outcome;
        } else if (add_option(&builder, args[i], 0) < 0) {
            return KEY_FAILED;
        }
    }
    key->hash = mix(key->hash, key->kind_hash);
    return builder.uncacheable ? KEY_UNCACHEABLE : KEY_BUILT;
}

void call_key_release(CallKey *key) {
    while (key->object_count) Py_DECREF(key->objects[--key->object_count]);
}

/* The largest power of two, up to a cache line, that divides the array's address. */
uint64_t array_alignment(PyArrayObject *array) {
    uintptr_t address = (uintptr_t)PyArray_BYTES(array) | 64;
    return address & -address;
}

PyObject *call_key_alignment(PyObject *module, PyObject *array) {
    if (!PyArray_Check(array)) return PyErr_Format(PyExc_TypeError, "expected an array");
    return PyLong_FromUnsignedLongLong(array_alignment((PyArrayObject *)array));
}

PyObject *call_key_overlap(PyObject *module, PyObject *args) {
    PyArrayObject *a, *b;
    if (!PyArg_ParseTuple(args, "O!O!", &PyArray_Type, &a, &PyArray_Type, &b)) return NULL;
    return PyLong_FromLong(overlap(a, b));
}

PyObject *call_key_set_keyed_type(PyObject *module, PyObject *type) {
    if (!PyType_Check(type)) return PyErr_Format(PyExc_TypeError, "expected a type");
    Py_XSETREF(keyed_type, (PyTypeObject *)Py_NewRef(type));
    Py_RETURN_NONE;
}

int call_key_init(void) {
    out_name = PyUnicode_InternFromString("out");
    key_name = PyUnicode_InternFromString("key");
    shape_name = PyUnicode_InternFromString("shape");
    strides_name = PyUnicode_InternFromString("strides");
    return out_name && key_name && shape_name && strides_name ? 0 : -1;
}
