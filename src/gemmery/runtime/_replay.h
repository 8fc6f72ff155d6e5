// The replay. encoding.py writes a program as words: each Step, its parameters' offsets, its Maps and its Patches.
#pragma once
#include "_guard.h"

enum { MOST_SCALARS = 64, MOST_PARAMETERS = 256, MOST_PARAMETER_BYTES = 4096 };

typedef struct {
  int64_t kernel, grid[3], threads, shared_bytes, cluster[3], overlaps;
  int64_t first_byte, size_bytes;  // of its parameters, among the program's
  int64_t parameters, maps, patches;
} Step;

typedef struct {
  int64_t at, tensor, offset_bytes;
  int64_t element, shape[3], strides_bytes[2], box[3], clears_bit_85;
  int64_t address;  // that it is encoded for, or -1
} Map;

typedef struct {
  int64_t at;
  int64_t kind;  // 'P' an address, 'f' and 'd' a scalar, 'c' the tile counter, 'i' the value
  int64_t index, value;  // of a tensor and the offset into it, or of a scalar
} Patch;

typedef struct {
  PyObject_HEAD
  int64_t *words, *end;
  char* parameters;  // aligned, and with the tensor maps as they were last encoded
  int ordinal, tensors, scalars;  // its device, and how many of each it reads
  PyObject *allocators, *returned, *current_stream, *current_device, *counter, *in_python;
  PyObject* mark_written;  // None, unless it writes `out`, which then comes before the inputs among its tensors
} Replay;

static PyObject* replay_type;

typedef struct {
  uint64_t addresses[MOST_TENSORS];
  double scalars[MOST_SCALARS];
  void* stream;
  int32_t counter;
} Values;

static char* aligned(void* memory) { return (char*)memory + -(uintptr_t)memory % 64; }

static int point_at(Map* map, char* encoded, int64_t address) {
  const uint32_t box[3] = {map->box[0], map->box[1], map->box[2]}, steps[3] = {1, 1, 1};
  const int error = map->address >= 0
                        ? cuda.replace_address(encoded, address)
                        : cuda.encode_tiled(encoded, map->element, 3, address, map->shape, map->strides_bytes, box,
                                            steps, 0, SWIZZLE_128B, L2_PROMOTION_128B, 0);
  if (map->clears_bit_85) encoded[85 / 8] &= ~(1 << 85 % 8);
  map->address = error ? -1 : address;
  return error;
}

static void apply(const Patch* patch, const Values* values, char* parameters) {
  char* to = parameters + patch->at;
  if (patch->kind == 'P') {
    memcpy(to, &(uint64_t){values->addresses[patch->index] + patch->value}, 8);
  } else if (patch->kind == 'c' || patch->kind == 'i') {
    memcpy(to, &(int32_t){patch->kind == 'c' ? values->counter : patch->value}, 4);
  } else {
    const double scalar = patch->index < 0 ? 1 : values->scalars[patch->index];
    if (patch->kind == 'd') memcpy(to, &scalar, 8);
    else memcpy(to, &(float){scalar}, 4);
  }
}

static int launch(const Step* step, void** parameters, void* stream) {
  const int64_t *grid = step->grid, *cluster = step->cluster;
  LaunchAttribute attributes[2], *end = attributes;
  if (cluster[0] * cluster[1] * cluster[2] > 1)
    *end++ = (LaunchAttribute){CLUSTER_DIMENSION, 0, {cluster[0], cluster[1], cluster[2]}};
  if (step->overlaps) *end++ = (LaunchAttribute){PROGRAMMATIC_STREAM_SERIALIZATION, 0, {1}};
  const LaunchConfig config = {
      {grid[0], grid[1], grid[2]}, {step->threads, 1, 1}, step->shared_bytes, stream, attributes, end - attributes};
  PyThreadState* thread = PyEval_SaveThread();  // a launch waits while the GPU's queue is full
  const int error = cuda.launch(&config, (void*)(intptr_t)step->kernel, parameters, NULL);
  PyEval_RestoreThread(thread);
  return error;
}

// Threads may share a Replay: each step's tensor maps are updated and copied while this one holds the GIL.
static int launch_all(Replay* self, const Values* values) {
  char memory[MOST_PARAMETER_BYTES + 64], *own = aligned(memory);
  void* table[MOST_PARAMETERS];
  int error = 0;
  for (int64_t* word = self->words; word < self->end && !error;) {
    const Step* step = (Step*)word;
    int64_t* offsets = (int64_t*)(step + 1);
    Map* maps = (Map*)(offsets + step->parameters);
    Patch* patches = (Patch*)(maps + step->maps);
    word = (int64_t*)(patches + step->patches);

    char* shared = self->parameters + step->first_byte;
    for (Map* map = maps; map < maps + step->maps && !error; ++map) {
      const int64_t address = values->addresses[map->tensor] + map->offset_bytes;
      if (address != map->address && map->box[1]) error = point_at(map, shared + map->at, address);
    }
    memcpy(own, shared, step->size_bytes);
    for (int i = 0; i < step->patches; ++i) apply(patches + i, values, own);
    for (int i = 0; i < step->parameters; ++i) table[i] = own + offsets[i];
    if (!error) error = launch(step, table, values->stream);
  }
  if (!error) return 0;
  const char* name = "an unknown error";
  cuda.get_error_name(error, &name);
  return PyErr_Format(PyExc_RuntimeError, "the CUDA driver reported %s", name), -1;
}

// The number in a new reference, or -1 with an exception.
static int64_t number(PyObject* value) {
  const int64_t found = value ? PyLong_AsLongLong(value) : -1;
  Py_XDECREF(value);
  return found;
}

// Whether its device is PyTorch's current one, this thread has a context there, and no graph is being captured.
static int may_launch(Replay* self, Values* values) {
  int ordinal, capturing = 0;
  if (self->current_device != Py_None && number(PyObject_CallNoArgs(self->current_device)) != self->ordinal) return 0;
  if (cuda.ctx_get_device(&ordinal) || ordinal != self->ordinal) return 0;
  values->stream = (void*)(intptr_t)number(PyObject_CallNoArgs(self->current_stream));
  // The default stream cannot be captured.
  return !PyErr_Occurred() && !(values->stream && (cuda.stream_is_capturing(values->stream, &capturing) || capturing));
}

// Returns 0 after an exception. A stream keeps its counter, so Python is asked only when the stream changes.
static int find_counter(Replay* self, Values* values) {
  static struct {
    PyObject* asked;
    uint64_t stream_id;
    int32_t counter;
  } last;
  uint64_t id = 0;
  if (cuda.stream_get_id(values->stream, &id) || id != last.stream_id || self->counter != last.asked) {
    const int32_t counter = number(PyObject_CallFunction(self->counter, "L", (long long)(intptr_t)values->stream));
    if (PyErr_Occurred()) return 0;
    PyObject* before = last.asked;
    last.asked = Py_NewRef(self->counter), last.stream_id = id, last.counter = values->counter = counter;
    return Py_XDECREF(before), 1;
  }
  return values->counter = last.counter, 1;
}

static int read_address(PyObject* x, uint64_t* address) {
  DLTensor view;
  if (x == Py_None) return *address = 0, 1;
  return torch.exchange->view(x, &view) ? 0 : (*address = address_of(&view), 1);
}

// Whether the arguments from `first` on are inputs, an `out` and scalars, enough of each, and all readable.
static int read_arguments(Replay* self, PyObject* args, Py_ssize_t first, const Key* known, Values* values) {
  const Py_ssize_t allocated = PyTuple_Size(self->allocators), wanted = self->tensors - allocated;
  if (PyTuple_Size(args) < first + 2 + self->scalars) return 0;
  for (int i = 0; i < self->scalars; ++i) values->scalars[i] = PyFloat_AsDouble(PyTuple_GetItem(args, first + 2 + i));
  if (PyErr_Occurred()) return 0;
  if (self->mark_written != Py_None) {
    if (!known || wanted > known->places) return 0;
    values->addresses[allocated] = known->starts[known->places - 1];
    memcpy(values->addresses + allocated + 1, known->starts, (wanted - 1) * sizeof(uint64_t));
    return !truth(PyObject_CallFunctionObjArgs(torch.is_inference, PyTuple_GetItem(args, first + 1), NULL));
  }
  if (known && wanted < known->places) {
    for (Py_ssize_t i = 0; i < wanted; ++i) values->addresses[allocated + i] = known->starts[i];
    return 1;
  }
  PyObject* inputs = PySequence_Tuple(PyTuple_GetItem(args, first));
  int sound = inputs && PyTuple_Size(inputs) >= wanted;
  for (Py_ssize_t i = 0; sound && i < wanted; ++i)
    sound = read_address(PyTuple_GetItem(inputs, i), values->addresses + allocated + i);
  Py_XDECREF(inputs);
  return sound;
}

static PyObject* call_with_rest(PyObject* function, PyObject* args, Py_ssize_t first) {
  PyObject* rest = PyTuple_GetSlice(args, first, PyTuple_Size(args));
  PyObject* result = rest ? PyObject_Call(function, rest, NULL) : NULL;
  Py_XDECREF(rest);
  return result;
}

// `known` has the inputs' addresses, if the guard has read them already.
static PyObject* replay(Replay* self, PyObject* args, Py_ssize_t first, const Key* known) {
  Values values;
  const Py_ssize_t count = PyTuple_Size(self->allocators);
  if (!may_launch(self, &values) || !read_arguments(self, args, first, known, &values)) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear();  // Python meets the same error, unless it can do better
    return call_with_rest(self->in_python, args, first);
  }
  if (self->counter != Py_None && !find_counter(self, &values)) return NULL;
  PyObject* allocated = PyTuple_New(count);
  int sound = allocated != NULL;
  for (Py_ssize_t i = 0; sound && i < count; ++i) {
    PyObject* x = PyObject_CallNoArgs(PyTuple_GetItem(self->allocators, i));
    sound = x && !PyTuple_SetItem(allocated, i, x) && read_address(x, values.addresses + i);
  }
  PyObject* result = sound && !launch_all(self, &values) ? PyObject_GetItem(allocated, self->returned) : NULL;
  Py_XDECREF(allocated);
  if (!result || self->mark_written == Py_None) return result;
  Py_DECREF(result);
  PyObject* out = PyTuple_GetItem(args, first + 1);
  return truth(PyObject_CallFunction(self->mark_written, "((O))", out)) < 0 ? NULL : Py_NewRef(out);
}

static PyObject* replay_call(Replay* self, PyObject* args, PyObject* keywords) {
  return keywords ? PyObject_Call(self->in_python, args, keywords) : replay(self, args, 0, NULL);
}

static PyObject* replay_new(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  Replay* self = (Replay*)PyType_GenericAlloc(type, 0);
  PyObject *words, *parameters, *held[7];
  if (!self) return NULL;
  if (!PyArg_ParseTuple(args, "SSiiiO!OOOOOO", &words, &parameters, &self->ordinal, &self->tensors, &self->scalars,
                        &PyTuple_Type, held, held + 1, held + 2, held + 3, held + 4, held + 5, held + 6))
    return Py_DECREF(self), NULL;
  self->allocators = Py_NewRef(held[0]), self->returned = Py_NewRef(held[1]);
  self->current_stream = Py_NewRef(held[2]), self->current_device = Py_NewRef(held[3]);
  self->counter = Py_NewRef(held[4]), self->in_python = Py_NewRef(held[5]), self->mark_written = Py_NewRef(held[6]);

  const Py_ssize_t word_bytes = PyBytes_Size(words), parameter_bytes = PyBytes_Size(parameters);
  if (!(self->words = PyMem_Malloc(word_bytes + 64 + parameter_bytes))) return Py_DECREF(self), PyErr_NoMemory();
  self->end = self->words + word_bytes / sizeof(int64_t), self->parameters = aligned(self->end);
  memcpy(self->words, PyBytes_AsString(words), word_bytes);
  memcpy(self->parameters, PyBytes_AsString(parameters), parameter_bytes);
  return (PyObject*)self;
}

static void replay_dealloc(Replay* self) {
  PyObject* held[] = {self->allocators, self->returned,  self->current_stream, self->current_device,
                      self->counter,    self->in_python, self->mark_written,   (PyObject*)Py_TYPE((PyObject*)self)};
  PyMem_Free(self->words);
  PyObject_Free(self);
  for (size_t i = 0; i < sizeof held / sizeof *held; ++i) Py_XDECREF(held[i]);
}
