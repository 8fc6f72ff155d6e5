// The guard of guards.py: from a call's tensors to its key.
#pragma once
#include "_abi.h"

enum { MOST_KEY_WORDS = 256, MOST_TENSORS = 64 };

typedef struct {
  int64_t words[MOST_KEY_WORDS];
  int count, tensors, learning, is_float32;
  uint64_t first_address;
  int places;  // the inputs and then `out`, given or not
  uint64_t starts[MOST_TENSORS], ends[MOST_TENSORS];
} Key;

typedef enum { FAILED = -1, NOTED, NOT_PLAIN, UNUSUAL } Verdict;

static Verdict note(Key* key, PyObject* x) {
  DLTensor view;
  if (key->count + 2 > MOST_KEY_WORDS || key->places == MOST_TENSORS) return UNUSUAL;
  const int place = key->places++;
  key->starts[place] = key->ends[place] = 0;
  if (x == Py_None) return key->words[key->count++] = -1, NOTED;
  if ((PyObject*)Py_TYPE(x) != torch.tensor && (PyObject*)Py_TYPE(x) != torch.parameter) return NOT_PLAIN;
  int special = key->learning ? truth(PyObject_GetAttr(x, torch.requires_grad)) : 0;
  if (!special) special = truth(PyObject_CallFunctionObjArgs(torch.is_neg, x, NULL));
  if (special) return special < 0 ? FAILED : NOT_PLAIN;
  if (torch.exchange->view(x, &view)) return PyErr_Clear(), UNUSUAL;  // sparse, nested, or on the meta device
  if (view.code == DL_COMPLEX || key->count + 3 + 2 * view.ndim > MOST_KEY_WORDS) return UNUSUAL;

  const uint64_t address = address_of(&view);
  if (key->tensors++ == 0) key->first_address = address, key->is_float32 = view.code == DL_FLOAT && view.bits == 32;
  const int aliased = key->tensors == 2 && address == key->first_address;
  const uint8_t kind[8] = {view.ndim,        view.code,      view.bits,    view.lanes,
                           view.device_type, view.device_id, address % 16, aliased};
  memcpy(key->words + key->count++, kind, sizeof kind);
  int64_t last = 0;
  for (int i = 0; i < view.ndim; ++i) {
    key->words[key->count++] = view.shape[i];
    key->words[key->count++] = view.strides[i];
    if (view.shape[i]) last += (view.shape[i] - 1) * view.strides[i];
  }
  key->starts[place] = address, key->ends[place] = address + (last + 1) * ((view.bits * view.lanes + 7) / 8);
  return NOTED;
}

static int out_overlaps(const Key* key) {
  const int out = key->places - 1;
  for (int i = 0; i < out; ++i)
    if (key->starts[i] < key->ends[out] && key->starts[out] < key->ends[i]) return 1;
  return 0;
}

// A new reference, or NULL after an exception. `key` is complete only if that is to bytes.
static PyObject* layout_of(Key* key, PyObject* sequence, PyObject* out, int minds_grad) {
  PyObject* inputs = PySequence_Tuple(sequence);
  if (!inputs) return NULL;
  key->count = 1, key->places = key->tensors = key->is_float32 = 0;
  key->learning = minds_grad ? truth(PyObject_CallNoArgs(torch.is_grad_enabled)) : 0;
  Verdict verdict = key->learning < 0 ? FAILED : NOTED;
  for (Py_ssize_t i = 0, size = PyTuple_Size(inputs); i <= size && verdict == NOTED; ++i)
    verdict = note(key, i < size ? PyTuple_GetItem(inputs, i) : out);
  Py_DECREF(inputs);
  if (verdict == FAILED) return NULL;
  if (verdict == NOT_PLAIN) Py_RETURN_NONE;
  if (verdict == UNUSUAL) return PyObject_CallFunctionObjArgs(torch.layout_in_python, sequence, out, NULL);
  const int tf32 = key->is_float32 ? truth(PyObject_CallNoArgs(torch.tf32_allowed)) : 0;
  memcpy(key->words, (uint8_t[8]){out_overlaps(key), tf32}, 8);
  return tf32 < 0 ? NULL : PyBytes_FromStringAndSize((const char*)key->words, key->count * sizeof(int64_t));
}

// The same for a complete key, but without the sizes and strides of its first tensor's leading dimensions.
static PyObject* without_rows(const Key* key) {
  enum { KIND = 1, SIZES = 2 };  // the places of that tensor's words
  int64_t words[MOST_KEY_WORDS];
  memcpy(words, key->words, key->count * sizeof(int64_t));
  const int ndim = key->starts[0] ? *(const uint8_t*)(words + KIND) : 0;
  for (int i = 0; i < 2 * (ndim - 1); ++i) words[SIZES + i] = -1;
  return PyBytes_FromStringAndSize((const char*)words, key->count * sizeof(int64_t));
}

static PyObject* layout_without_rows(PyObject* module, PyObject* inputs) {
  Key key;
  PyObject* whole = layout_of(&key, inputs, Py_None, 1);
  PyObject* found = !whole ? NULL : PyBytes_CheckExact(whole) ? without_rows(&key) : Py_NewRef(Py_None);
  Py_XDECREF(whole);
  return found;
}

static PyObject* layout(PyObject* module, PyObject* const* args, Py_ssize_t count) {
  Key key;
  if (count != 2) return PyErr_Format(PyExc_TypeError, "layout takes a call's inputs and its out");
  return layout_of(&key, args[0], args[1], 1);
}
