/* The texts of the errors that every runtime has. */
#ifndef TCC_ERRORS_H
#define TCC_ERRORS_H

#include "tcc.h"

static const char *common_error_text(int error, const char *const *failures) {
    for (int status = -1; failures && *failures; status--, failures++)
        if (status == error) return *failures;
    switch (error) {
    case TCC_OK:
        return "no error.";
    case TCC_ERROR_INDEX:
        return "an index is out of range.\nCheck the values of the inputs that the model uses as indices.";
    case TCC_ERROR_DIVISION:
        return "an integer was divided by zero.\nCheck the values of the inputs that the model divides by.";
    case TCC_ERROR_ENTRY:
        return "the model has no such entry.\nUse one of the names in its manifest.";
    case TCC_ERROR_TILES:
        return "Linux refuses this process the use of AMX. It does so before version 5.16, in some sandboxes, and if "
               "a thread has too small a signal stack.\n"
               "Convert the model again with --cpu x86-64-v4-bf16, which needs no AMX.";
    default:
        return "unknown error.";
    }
}

#endif
