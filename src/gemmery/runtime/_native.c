// The native launcher: a repeated call's guard, lookup and replay, in C. See guards.py, dispatch.py and native.py.
//
// It links neither PyTorch nor CUDA, so one build serves every version of them. Tensors are read through DLPack's
// C exchange API, the driver's functions arrive as addresses, and whatever is unusual goes back to Python.
#include "_replay.h"

// The lookup.

enum { MOST_VARIABLES = 8 };

static struct {
  PyObject *situation, *out_of_memory;
  PyObject *namespaces[MOST_VARIABLES], *names[MOST_VARIABLES];  // of the variables that a situation depends on
  int variables;
} dispatch;

// What `dispatch._situation` last gave this thread. Asking PyTorch anew would take a fifth of a call's time.
static _Thread_local struct Situation {
  PyObject *answer, *values[MOST_VARIABLES];
  PyObject *calls, *circumstances;  // borrowed from the answer
  int is_traced, autocasts;
  const uint64_t* keys_at;
  uint64_t keys[2];
} thread_situation;

static const struct Situation* situation(void) {
  struct Situation* last = &thread_situation;
  int holds = last->keys_at && !memcmp(last->keys_at, last->keys, sizeof last->keys);
  for (int i = 0; i < dispatch.variables; ++i) {
    PyObject *value = PyDict_GetItemWithError(dispatch.namespaces[i], dispatch.names[i]), *before = last->values[i];
    if (value != before) holds = 0, last->values[i] = Py_XNewRef(value), Py_XDECREF(before);
  }
  if (holds) return last;
  unsigned long long keys_at;
  last->keys_at = NULL;
  PyObject *answer = PyObject_CallNoArgs(dispatch.situation), *before = last->answer;
  if (!answer || !PyArg_ParseTuple(answer, "O!OppK", &PyDict_Type, &last->calls, &last->circumstances,
                                   &last->is_traced, &last->autocasts, &keys_at))
    return Py_XDECREF(answer), NULL;
  if ((last->keys_at = (void*)(uintptr_t)keys_at)) memcpy(last->keys, last->keys_at, sizeof last->keys);
  last->answer = answer;
  Py_XDECREF(before);
  return last;
}

// Has the layer that differs from this call only in its rows prepare it. NULL if there is none, or it will not.
static PyObject* resized(PyObject* calls, PyObject* key, const Key* read, PyObject* inputs) {
  PyObject* tensors = without_rows(read);
  PyObject* wider = tensors ? PyTuple_Pack(3, PyTuple_GetItem(key, 0), PyTuple_GetItem(key, 2), tensors) : NULL;
  PyObject* resize = wider ? Py_XNewRef(PyDict_GetItemWithError(calls, wider)) : NULL;
  PyObject* call = resize ? PyObject_CallFunctionObjArgs(resize, key, inputs, NULL) : NULL;
  Py_XDECREF(tensors), Py_XDECREF(wider), Py_XDECREF(resize);
  if (call == Py_None) Py_CLEAR(call);
  return call;
}

// Its key is that of `dispatch.key_of`.
static PyObject* call_prepared(PyObject* args, int minds_grad) {
  if (PyTuple_Size(args) < 3) return PyErr_Format(PyExc_TypeError, "repeat takes a call's settings, inputs and out");
  PyObject* settings = PyTuple_GetItem(args, 0);
  const struct Situation* now = situation();
  if (!now) return NULL;
  if (now->is_traced || (now->autocasts && !PyCallable_Check(settings))) Py_RETURN_NOTIMPLEMENTED;

  Key read;
  PyObject *tensors = layout_of(&read, PyTuple_GetItem(args, 1), PyTuple_GetItem(args, 2), minds_grad), *result = NULL;
  PyObject* key = tensors && tensors != Py_None ? PyTuple_Pack(3, settings, tensors, now->circumstances) : NULL;
  PyObject* call = key ? Py_XNewRef(PyDict_GetItemWithError(now->calls, key)) : NULL;
  if (key && !call && !PyErr_Occurred() && PyBytes_CheckExact(tensors))
    call = resized(now->calls, key, &read, PyTuple_GetItem(args, 1));
  if (call && (PyObject*)Py_TYPE(call) == replay_type)
    result = replay((Replay*)call, args, 1, PyBytes_CheckExact(tensors) ? &read : NULL);
  else if (call)
    result = call_with_rest(call, args, 1);
  Py_XDECREF(tensors), Py_XDECREF(key), Py_XDECREF(call);
  if (result || (PyErr_Occurred() && !PyErr_ExceptionMatches(dispatch.out_of_memory))) return result;
  PyErr_Clear();
  Py_RETURN_NOTIMPLEMENTED;
}

static PyObject* repeat(PyObject* module, PyObject* args) { return call_prepared(args, 1); }
static PyObject* recall(PyObject* module, PyObject* args) { return call_prepared(args, 0); }

// The module.

static PyObject* use_torch(PyObject* module, PyObject* args) {
  PyObject* capsule;
  if (!PyArg_ParseTuple(args, "OOOOOO", &capsule, &torch.tensor, &torch.parameter, &torch.is_grad_enabled,
                        &torch.tf32_allowed, &torch.layout_in_python))
    return NULL;
  Py_INCREF(args);  // for good
  if (!(torch.exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api"))) return NULL;
  if (torch.exchange->major != 1 || !torch.exchange->view)
    return PyErr_Format(PyExc_ImportError, "PyTorch has no DLPack 1 with views of tensors");
  torch.requires_grad = PyUnicode_InternFromString("requires_grad");
  torch.is_neg = PyObject_GetAttrString(torch.tensor, "is_neg");
  torch.is_inference = PyObject_GetAttrString(torch.tensor, "is_inference");
  return torch.requires_grad && torch.is_neg && torch.is_inference ? Py_NewRef(Py_None) : NULL;
}

static PyObject* use_calls(PyObject* module, PyObject* args) {
  PyObject* variables;
  if (!PyArg_ParseTuple(args, "OO!O", &dispatch.situation, &PyTuple_Type, &variables, &dispatch.out_of_memory))
    return NULL;
  Py_INCREF(args);  // for good
  if (PyTuple_Size(variables) > MOST_VARIABLES) return PyErr_Format(PyExc_ValueError, "too many variables");
  for (int i = dispatch.variables = 0; i < PyTuple_Size(variables); dispatch.variables = ++i) {
    PyObject* pair = PyTuple_GetItem(variables, i);
    if (!PyArg_ParseTuple(pair, "O!U", &PyDict_Type, dispatch.namespaces + i, dispatch.names + i)) return NULL;
  }
  Py_RETURN_NONE;
}

static PyObject* use_driver(PyObject* module, PyObject* addresses) {
  if (PyBytes_Size(addresses) != sizeof cuda) return PyErr_Format(PyExc_ValueError, "use_driver takes seven addresses");
  memcpy(&cuda, PyBytes_AsString(addresses), sizeof cuda);
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"layout", (PyCFunction)(void (*)(void))layout, METH_FASTCALL, "As guards.layout, once use_torch has been called."},
    {"layout_without_rows", layout_without_rows, METH_O, "For inputs alone. None unless they are usual."},
    {"repeat", repeat, METH_VARARGS, "As dispatch.repeat, once use_calls has been called."},
    {"recall", recall, METH_VARARGS, "As dispatch.recall."},
    {"use_calls", use_calls, METH_VARARGS, NULL},
    {"use_torch", use_torch, METH_VARARGS, NULL},
    {"use_driver", use_driver, METH_O, NULL},
    {NULL},
};

static PyType_Slot replay_slots[] = {
    {Py_tp_new, replay_new}, {Py_tp_call, replay_call}, {Py_tp_dealloc, replay_dealloc}, {0}};
static PyType_Spec replay_spec = {
    "gemmery.runtime._native.Replay", sizeof(Replay), 0, Py_TPFLAGS_DEFAULT, replay_slots};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "gemmery.runtime._native", NULL, -1, functions};

PyMODINIT_FUNC PyInit__native(void) {
  PyObject* module = PyModule_Create(&definition);
  replay_type = PyType_FromSpec(&replay_spec);
  const int failed = !module || !replay_type || PyModule_AddObjectRef(module, "Replay", replay_type) ||
                     PyModule_AddIntMacro(module, MOST_TENSORS) || PyModule_AddIntMacro(module, MOST_SCALARS) ||
                     PyModule_AddIntMacro(module, MOST_PARAMETERS) ||
                     PyModule_AddIntMacro(module, MOST_PARAMETER_BYTES);
  if (failed) Py_CLEAR(module);
  return module;
}
