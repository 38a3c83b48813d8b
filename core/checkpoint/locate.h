/* From what a user calls a model to its folder. */
#ifndef MOE_CHECKPOINT_LOCATE_H
#define MOE_CHECKPOINT_LOCATE_H

#include "checkpoint/fault.h"

/* Resolves a model's folder, its JSON config, an entry of the Hugging Face cache, or the Hub's name for one. The caller
 * frees both results. */
void moe_locate_model(const char *path, char **folder, char **config_path, moe_fault *fault);

/* The same for a file that is named itself. */
void moe_locate_file(const char *path, char **folder, char **file_path, moe_fault *fault);

#endif
