/* Exceptions, and the few conversions that every file needs. */
#include "native.h"

#include <stdarg.h>

PyObject *to_text(void *text)
{
    return text ? PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace") : Py_NewRef(Py_None);
}

void append(PyObject **list, PyObject *item)
{
    if (!item || PyList_Append(*list, item) != 0)
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

exception put_aside(void)
{
    exception aside = {0};
    PyErr_Fetch(&aside.type, &aside.value, &aside.traceback);
    return aside;
}

void raise_again(exception aside)
{
    PyErr_Restore(aside.type, aside.value, aside.traceback);
}

bool succeeded(moe_status status, const moe_error *error)
{
    if (status == MOE_OK)
        return true;
    PyObject *errors = PyImport_ImportModule("moe_runtime._errors");
    PyObject *raised =
        errors ? PyObject_CallMethod(errors, "from_status", "iO&", (int)status, to_text, error->message) : NULL;
    if (raised)
        PyErr_SetObject((PyObject *)Py_TYPE(raised), raised);
    Py_XDECREF(raised);
    Py_XDECREF(errors);
    return false;
}

bool refuse(moe_status status, const char *format, ...)
{
    moe_error error;
    va_list values;
    va_start(values, format);
    vsnprintf(error.message, sizeof error.message, format, values);
    va_end(values);
    return succeeded(status, &error);
}
