// The Python module. It uses the stable ABI and no torch header, so one build serves every Python
// and torch release. Tensors arrive as addresses: Python checks their shapes, and checks.h the
// indices that they hold.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <new>

#include "calls.h"

namespace foveate {
namespace {

const std::vector<InstructionSet> kAvailable = detect_instruction_sets();

// Sets Python's error if the arguments are wrong.
std::vector<Call> prepare_all(PyObject* list, const InstructionSet& set) {
  std::vector<Call> calls;
  std::vector<Field> fields;
  for (Py_ssize_t i = 0; i < PyList_Size(list) && !PyErr_Occurred(); ++i) {
    PyObject* tuple = PyList_GetItem(list, i);
    fields.clear();
    for (Py_ssize_t at = 0, size = PyTuple_Size(tuple); at < size; ++at) {
      PyObject* value = PyTuple_GetItem(tuple, at);
      if (Py_IS_TYPE(value, &PyFloat_Type) || (!PyLong_CheckExact(value) && PyFloat_Check(value))) {
        fields.push_back({0, PyFloat_AsDouble(value), true});
      } else {
        fields.push_back({PyLong_AsLongLong(value), 0, false});
        if (fields.back().integer == -1 && PyErr_Occurred()) break;
      }
    }
    if (PyErr_Occurred()) break;
    if (const char* problem = prepare(fields, set, calls.emplace_back()))
      PyErr_SetString(PyExc_ValueError, problem);
  }
  return calls;
}

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() noexcept(false) { PyEval_RestoreThread(state); }  // at exit, this ends the thread
};

// run(instruction_set, threads, [(kernel, *fields of its arguments), ...])
// All calls are checked first. That is sound, since no kernel writes an index.
PyObject* run(PyObject*, PyObject* arguments) {
  unsigned set;
  int threads;
  PyObject* list;
  if (!PyArg_ParseTuple(arguments, "IiO!", &set, &threads, &PyList_Type, &list)) return nullptr;
  if (set >= kAvailable.size() || threads < 1)
    return PyErr_Format(PyExc_ValueError, "no instruction set %u with %d threads", set, threads);
  try {
    const std::vector<Call> calls = prepare_all(list, kAvailable[set]);
    if (PyErr_Occurred()) return nullptr;
    const WithoutGil released;
    for (const Call& call : calls) call(threads);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
  return Py_BuildValue("");
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* sets = PyList_New(kAvailable.size());
  for (size_t i = 0; sets && i < kAvailable.size(); ++i) {
    const InstructionSet& set = kAvailable[i];
    PyObject* entry = Py_BuildValue("siiii", set.name, set.lanes, set.panel_width,
                                    set.has_short_sums, set.bfloat16_linear != nullptr);
    if (!entry || PyList_SetItem(sets, i, entry) < 0) Py_CLEAR(sets);
  }
  return sets;
}

PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"run", run, METH_VARARGS, nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_cpu", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace foveate

PyMODINIT_FUNC PyInit__cpu() { return PyModule_Create(&foveate::definition); }
