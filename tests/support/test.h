/* CMocka, with the headers that it needs first, and assertions that it lacks. */
#ifndef MOE_TESTS_SUPPORT_TEST_H
#define MOE_TESTS_SUPPORT_TEST_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#define assert_contains(text, part) assert_containment((text), (part), 1, __FILE__, __LINE__)
#define assert_lacks(text, part) assert_containment((text), (part), 0, __FILE__, __LINE__)

static inline void assert_containment(const char *text, const char *part, int wanted, const char *file, int line)
{
    if (text && (strstr(text, part) != NULL) == wanted)
        return;
    print_error("\"%s\" %s in:\n%s\n", part, wanted ? "is not" : "is", text ? text : "(null)");
    _fail(file, line);
}

#endif
