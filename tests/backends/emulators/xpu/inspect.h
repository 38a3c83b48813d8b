/* What a test may ask the emulator, beside Level Zero. */
#ifndef XPU_EMULATOR_INSPECT_H
#define XPU_EMULATOR_INSPECT_H

/* The names of the kernels launched since the last call, with a space after each; a "+" marks one that was built for
 * the large register file. The text lasts until the next call. */
__attribute__((visibility("default"))) const char *xpu_emulator_take_launches(void);

/* Makes the n-th allocation or module from now fail, counting from 1; 0 cancels. Returns how many were still to come
 * before the failure that was asked for earlier, so 0 if it has happened. */
__attribute__((visibility("default"))) unsigned xpu_emulator_fail_after(unsigned n);

#endif
