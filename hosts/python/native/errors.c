#include "native.h"

#include <stdarg.h>

PyObject *to_text(void *text)
{
    return text ? PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace") : Py_NewRef(Py_None);
}

bool succeeded(moe_status status, const moe_error *error)
{
    if (status == MOE_OK)
        return true;
    PyObject *errors = PyImport_ImportModule("moe_runtime._errors");
    PyObject *exception =
        errors ? PyObject_CallMethod(errors, "from_status", "iO&", (int)status, to_text, error->message) : NULL;
    if (exception)
        PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_XDECREF(exception);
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
