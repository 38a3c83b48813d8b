/* Every table of functions that the loader asks for. The other files override those that they fill. */

#define EMPTY_TABLE(name)                                                                                              \
    __attribute__((weak, visibility("default"))) int name(int version, void *table);                                   \
    int name(int version, void *table)                                                                                 \
    {                                                                                                                  \
        (void)version;                                                                                                 \
        (void)table;                                                                                                   \
        return 0;                                                                                                      \
    }

#include "tables.inc"
