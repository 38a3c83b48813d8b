/* The index of shards. A file outside the model's folder is watched, and must never be opened. */
#include "stage.h"

#include <stdio.h>
#include <sys/inotify.h>
#include <unistd.h>

static int watch_outside(void)
{
    static const char outside[] = "../whole.safetensors";
    stage_write(outside, "", 0);
    const int watcher = inotify_init1(IN_NONBLOCK);
    require(watcher >= 0 && inotify_add_watch(watcher, outside, IN_OPEN) >= 0);
    return watcher;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    static int watcher = -1;
    const input parts = input_split(data, bytes);
    if (!stage_fixture(&parts))
        return 0;
    if (watcher < 0)
        watcher = watch_outside();
    /* Under its own name, it would be read instead of the index. */
    (void)rename("model.safetensors", "whole.safetensors");
    stage_write("model.safetensors.index.json", parts.sections[0].text, parts.sections[0].bytes);
    stage_read_model(".");
    char event[256];
    require(read(watcher, event, sizeof event) < 0);
    return 0;
}
