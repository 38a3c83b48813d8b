#include "arch.h"

#include "base/numeric.h"

/* A matrix instruction at the wrong width is undefined, so a GPU runs without unless its driver or this list gives
 * the width. The first row that fits counts. */
static const struct {
    const char *name;
    uint32_t major; /* 0 for any */
    uint32_t first_minor;
    uint32_t last_minor;
    int xmx_lanes;
} archs[] = {
    {"xe-lp", 12, 0, 10, 0},   /* Iris Xe */
    {"dg2", 12, 55, 57, 8},    /* Arc A-series, Flex */
    {"pvc", 12, 60, 60, 16},   /* Data Center GPU Max */
    {"pvc-vg", 12, 61, 61, 0}, /* the same without XMX */
    {"mtl", 12, 70, 71, 0},    /* Meteor Lake, Arrow Lake S and U */
    {"arl", 12, 74, 74, 8},    /* Arrow Lake H */
    {"bmg", 20, 1, 2, 16},     /* Arc B-series */
    {"lnl", 20, 4, 4, 16},     /* Lunar Lake */
    {"ptl", 30, 0, 1, 16},     /* Panther Lake */
    {"xe", 0, 0, 0, 0},        {"xe-xmx8", 0, 0, 0, 8}, {"xe-xmx16", 0, 0, 0, 16},
};

const char *xpu_arch_name(uint32_t ip_version, int xmx_lanes)
{
    const uint32_t major = ip_version >> 22;
    const uint32_t minor = ip_version >> 14 & 0xff;
    for (size_t i = 0; i < MOE_COUNT_OF(archs); i++)
        if ((xmx_lanes < 0 || xmx_lanes == archs[i].xmx_lanes) &&
            (!archs[i].major ||
             (major == archs[i].major && minor >= archs[i].first_minor && minor <= archs[i].last_minor)))
            return archs[i].name;
    return "xe";
}

uint32_t xpu_arch_xmx_lanes(const char *name)
{
    for (size_t i = 0; i < MOE_COUNT_OF(archs); i++)
        if (strcmp(name, archs[i].name) == 0)
            return archs[i].xmx_lanes;
    return 0;
}
