/* config.json and the files of settings beside it, over a fixture's own weights. */
#include "stage.h"

#include <fnmatch.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    const input parts = input_split(data, bytes);
    if (!stage_fixture(&parts))
        return 0;
    stage_write("config.json", parts.sections[0].text, parts.sections[0].bytes);
    for (const section *side = parts.sections + 1; side < parts.sections + parts.count; side++)
        if (fnmatch("*quant*.json", side->name, FNM_PATHNAME | FNM_PERIOD) == 0)
            stage_write(side->name, side->text, side->bytes);
    stage_read_model(".");
    return 0;
}
