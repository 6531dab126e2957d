// The Python module. It uses the stable ABI and no torch header, so one build serves every Python
// and torch release. Tensors arrive as addresses: Python checks their shapes, and checks.h the
// indices that they hold.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <functional>
#include <new>
#include <type_traits>

#include "checks.h"

namespace foveate {
namespace {

// Best first.
std::vector<const InstructionSet*> detect_instruction_sets() {
  std::vector<const InstructionSet*> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    found.push_back(&kAvx512);
  if (avx2) found.push_back(&kAvx2);
#endif
  found.push_back(&kGeneric);
  return found;
}

const std::vector<const InstructionSet*> kAvailable = detect_instruction_sets();

// Converts a tuple's next item to whichever field it initialises.
struct Reader {
  PyObject* tuple;
  Py_ssize_t next, size;

  template <class T, class = std::enable_if_t<std::is_scalar_v<T>>>
  operator T() {
    if (next >= size || PyErr_Occurred()) {
      if (!PyErr_Occurred()) PyErr_SetString(PyExc_TypeError, "too few arguments for this kernel");
      return T{};
    }
    PyObject* value = PyTuple_GetItem(tuple, next++);
    if constexpr (std::is_pointer_v<T>) return static_cast<T>(PyLong_AsVoidPtr(value));
    else if constexpr (std::is_floating_point_v<T>) return PyFloat_AsDouble(value);
    else return static_cast<T>(PyLong_AsLongLong(value));
  }
};

void read(Reader& r, LinearArgs& args) { args = {r, r, r, r, r, r, r, r, r, r, r, r, r, r, r}; }
void read(Reader& r, NormArgs& args) { args = {r, r, r, r, r, r, r}; }
void read(Reader& r, RotaryArgs& args) { args = {r, r, r, r, r, r, r, r, r, r, r, r, r, r, r, r}; }
void read(Reader& r, PackedRotaryArgs& args) { args = {r, r, r, r, r, r}; }
void read(Reader& r, AttentionArgs& args) {
  args = {r, r, {r, r, r, r, r}, {r, r, r, r, r}, r, r, r, r, r, r, r, r, r, r, r, r, r, r};
}
void read(Reader& r, ResampleArgs& args) { args = {r, r, r, r, r, r, r, r, r}; }

using Call = std::function<void(int threads)>;

// Sets Python's error if the arguments are wrong.
template <class Args, void (*InstructionSet::*kKernel)(const Args&, int)>
Call prepare(Reader& reader, const InstructionSet& set) {
  Args args;
  read(reader, args);
  if (PyErr_Occurred()) return {};
  const bool is_long = reader.next < reader.size;
  if (const char* problem = is_long ? "too many arguments for this kernel" : fault(args, set))
    PyErr_SetString(PyExc_ValueError, problem);
  return [args, kernel = set.*kKernel](int threads) { kernel(args, threads); };
}

// The numbering is shared with ops.py.
constexpr Call (*kKernels[])(Reader&, const InstructionSet&) = {
    prepare<LinearArgs, &InstructionSet::linear>,
    prepare<NormArgs, &InstructionSet::norm>,
    prepare<RotaryArgs, &InstructionSet::rotate_and_cache>,
    prepare<AttentionArgs, &InstructionSet::attention>,
    prepare<ResampleArgs, &InstructionSet::resample>,
    prepare<PackedRotaryArgs, &InstructionSet::rotate_packed>,
};

std::vector<Call> prepare_all(PyObject* list, const InstructionSet& set) {
  std::vector<Call> calls;
  for (Py_ssize_t i = 0; i < PyList_Size(list) && !PyErr_Occurred(); ++i) {
    PyObject* tuple = PyList_GetItem(list, i);
    Reader reader{tuple, 0, PyTuple_Size(tuple)};
    const size_t kernel = reader;
    if (kernel < std::size(kKernels)) calls.push_back(kKernels[kernel](reader, set));
    else PyErr_SetString(PyExc_ValueError, "no such kernel");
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
    const std::vector<Call> calls = prepare_all(list, *kAvailable[set]);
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
    const InstructionSet& set = *kAvailable[i];
    PyObject* entry = Py_BuildValue("sii", set.name, set.lanes, set.panel_width);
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
