// The Python module. It uses the stable ABI and no torch header, so one build serves every Python
// and torch release. Tensors arrive as addresses: cpu.py checks their shapes, and this file the
// indices that they hold.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <new>
#include <type_traits>

#include "ops.h"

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

// Converts the next Python argument to whichever field it initialises.
struct Reader {
  PyObject* const* next;
  PyObject* const* end;

  template <class T, class = std::enable_if_t<std::is_scalar_v<T>>>
  operator T() {
    if (next == end) {
      PyErr_SetString(PyExc_TypeError, "too few arguments for this kernel");
      return T{};
    }
    PyObject* value = *next++;
    if constexpr (std::is_pointer_v<T>) return static_cast<T>(PyLong_AsVoidPtr(value));
    else if constexpr (std::is_floating_point_v<T>) return PyFloat_AsDouble(value);
    else return static_cast<T>(PyLong_AsLongLong(value));
  }
};

void read(Reader& r, LinearArgs& args) { args = {r, r, r, r, r, r, r, r, r, r, r, r, r, r, r}; }
void read(Reader& r, NormArgs& args) { args = {r, r, r, r, r, r, r}; }
void read(Reader& r, RotaryArgs& args) { args = {r, r, r, r, r, r, r, r, r, r, r, r, r}; }
void read(Reader& r, AttentionArgs& args) {
  args = {r, r, {r, r, r, r, r}, {r, r, r, r, r}, r, r, r, r, r, r, r, r, r, r, r, r, r};
}

// Each returns what is wrong with the indices, or null.
const char* fault(const NormArgs&) { return nullptr; }

const char* fault(const LinearArgs& args) {
  if ((args.type == WeightType::kInt8) != (args.scales != nullptr))
    return "int8 weights, and no others, need scales";
  if (!args.group_ends) return args.groups == 1 ? nullptr : "several matrices need group ends";
  int64_t row = 0;
  for (int64_t group = 0; group < args.groups; row = args.group_ends[group++])
    if (args.group_ends[group] < row) return "group ends must not fall";
  return row == args.rows ? nullptr : "the last group must end at the last row";
}

const char* fault(const RotaryArgs& args) {
  for (int64_t token = 0; token < args.tokens; ++token)
    if (args.slots[token] < 0 || args.slots[token] >= args.blocks * args.block_size)
      return "a slot lies outside the KV cache";
  return nullptr;
}

const char* fault(const AttentionArgs& args) {
  if (args.query_starts[0] != 0 || args.query_starts[args.sequences] != args.tokens)
    return "query starts must run from 0 to the number of tokens";
  for (int64_t sequence = 0; sequence < args.sequences; ++sequence) {
    const int64_t tokens = args.query_starts[sequence + 1] - args.query_starts[sequence];
    const int64_t length = args.lengths[sequence];
    if (tokens < 1 || tokens > length) return "a sequence needs from one query to one a key";
    if (length > args.table_width * args.block_size) return "a block table is too short";
    const int64_t* table = args.block_tables + sequence * args.table_width;
    for (int64_t page = 0; page * args.block_size < length; ++page)
      if (table[page] < 0 || table[page] >= args.blocks) return "a block lies outside the KV cache";
  }
  return nullptr;
}

// kernel(instruction_set, threads, *fields of Args)
template <class Args, void (*InstructionSet::*kKernel)(const Args&, int)>
PyObject* call(PyObject*, PyObject* const* values, Py_ssize_t count) {
  Reader reader{values, values + count};
  const size_t set = reader;
  const int threads = reader;
  Args args;
  read(reader, args);
  if (PyErr_Occurred()) return nullptr;
  const char* problem = reader.next != reader.end  ? "too many arguments for this kernel"
                        : set >= kAvailable.size() ? "no such instruction set"
                        : threads < 1              ? "a kernel needs a thread"
                                                   : fault(args);
  if (problem) {
    PyErr_SetString(PyExc_ValueError, problem);
    return nullptr;
  }
  bool out_of_memory = false;
  PyThreadState* state = PyEval_SaveThread();
  try {
    (kAvailable[set]->*kKernel)(args, threads);
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
  PyEval_RestoreThread(state);
  return out_of_memory ? PyErr_NoMemory() : Py_BuildValue("");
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

template <class Args, void (*InstructionSet::*kKernel)(const Args&, int)>
PyMethodDef method(const char* name) {
  return {name, (PyCFunction)(void (*)())call<Args, kKernel>, METH_FASTCALL, nullptr};
}

PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    method<LinearArgs, &InstructionSet::linear>("linear"),
    method<NormArgs, &InstructionSet::norm>("norm"),
    method<RotaryArgs, &InstructionSet::rotate_and_cache>("rotate_and_cache"),
    method<AttentionArgs, &InstructionSet::attention>("attention"),
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_cpu", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace foveate

PyMODINIT_FUNC PyInit__cpu() { return PyModule_Create(&foveate::definition); }
