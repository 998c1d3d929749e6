/* The formula evaluator. It reads a call's sizes from its operands, checks a program's guards, and
 * computes the numbers that its launches need. runtime/formulas.py compiles the instructions. */
#include "module.h"

enum { CONSTANT, EXTENT, STRIDE, INTEGER, ADD, MULTIPLY, FLOOR_DIVIDE, MINIMUM, MAXIMUM, EQUAL, UNEQUAL, AT_LEAST };

bool formulas_are_valid(const Instruction *code, Py_ssize_t length, Py_ssize_t operand_count) {
    for (Py_ssize_t i = 0; i < length; i++) {
        uint64_t opcode = code[i].opcode, a = code[i].a, b = code[i].b;
        if (opcode > AT_LEAST || (opcode >= ADD && Py_MAX(a, b) >= (uint64_t)i)) return false;
        if (opcode != CONSTANT && opcode < ADD && a >= (uint64_t)operand_count) return false;
    }
    return true;
}

static bool read_size(const Instruction *instruction, PyObject *operand, int64_t *result) {
    if (instruction->opcode == INTEGER) {
        int overflow = 1;
        if (PyLong_CheckExact(operand)) *result = PyLong_AsLongLongAndOverflow(operand, &overflow);
        return !overflow;
    }
    return array_size(operand, instruction->opcode == STRIDE, instruction->b, result);
}

bool formulas_evaluate(const Instruction *code, Py_ssize_t length, PyObject *const *operands, int64_t *registers) {
    for (Py_ssize_t i = 0; i < length; i++) {
        int64_t opcode = code[i].opcode, a = code[i].a, b = code[i].b, *result = &registers[i];
        if (opcode >= ADD) a = registers[a], b = registers[b];
        bool holds = true;
        switch (opcode) {
        case CONSTANT: *result = a; break;
        case ADD: holds = !__builtin_add_overflow(a, b, result); break;
        case MULTIPLY: holds = !__builtin_mul_overflow(a, b, result); break;
        case FLOOR_DIVIDE:
            if (b <= 0) return false;
            /* On Intel cores a 32-bit division is three times as fast. */
            *result = (uint64_t)(a | b) >> 32 ? a / b - (a % b < 0) : (uint32_t)a / (uint32_t)b;
            break;
        case MINIMUM: *result = Py_MIN(a, b); break;
        case MAXIMUM: *result = Py_MAX(a, b); break;
        case EQUAL: *result = holds = a == b; break;
        case UNEQUAL: *result = holds = a != b; break;
        case AT_LEAST: *result = holds = a >= b; break;
        default: holds = read_size(&code[i], operands[a], result);
        }
        if (!holds) return false;
    }
    return true;
}

PyObject *formulas_registers(PyObject *module, PyObject *args) {
    PyObject *bytes, *operands;
    if (!PyArg_ParseTuple(args, "SO!", &bytes, &PyTuple_Type, &operands)) return NULL;
    const Instruction *code = (const Instruction *)PyBytes_AS_STRING(bytes);
    Py_ssize_t length = PyBytes_GET_SIZE(bytes) / sizeof(Instruction);
    if (PyBytes_GET_SIZE(bytes) % sizeof(Instruction) || !formulas_are_valid(code, length, PyTuple_GET_SIZE(operands)))
        return PyErr_Format(PyExc_ValueError, "the formulas are not valid");
    int64_t *registers = PyMem_New(int64_t, length);
    if (!registers) return PyErr_NoMemory();
    bool holds = formulas_evaluate(code, length, PySequence_Fast_ITEMS(operands), registers);
    PyObject *list = holds ? PyList_New(length) : Py_NewRef(Py_None);
    for (Py_ssize_t i = 0; holds && list && i < length; i++) {
        PyObject *number = PyLong_FromLongLong(registers[i]);
        if (number)
            PyList_SET_ITEM(list, i, number);
        else
            Py_CLEAR(list);
    }
    PyMem_Free(registers);
    return list;
}
