#include "opencl.h"

#include <limits.h>
#include <sys/file.h>
#include <unistd.h>

__asm__(".pushsection .rodata\nxmx_source:\n.incbin \"" XMX_SOURCE "\"\n.byte 0\n.popsection");
extern const char xmx_source[] __attribute__((visibility("hidden")));

static cl_device_id cpu;
static cl_context cpu_context;
static cl_command_queue queue;

static void check(cl_int result, const char *what, cl_program program)
{
    static char log[1 << 16];
    if (result == CL_SUCCESS)
        return;
    if (program)
        clGetProgramBuildInfo(program, cpu, CL_PROGRAM_BUILD_LOG, sizeof log, log, NULL);
    fprintf(stderr, "xpu emulator: %s failed with OpenCL error %d\n%s", what, result, log);
    abort();
}

#define CHECK(call) check(call, #call, NULL)

static void start(void)
{
    cl_platform_id platform = NULL;
    cl_int result = CL_SUCCESS;
    CHECK(clGetPlatformIDs(1, &platform, NULL));
    CHECK(clGetDeviceIDs(platform, CL_DEVICE_TYPE_CPU, 1, &cpu, NULL));
    cpu_context = clCreateContext(NULL, 1, &cpu, NULL, NULL, &result);
    check(result, "clCreateContext", NULL);
    queue = clCreateCommandQueueWithProperties(cpu_context, cpu, NULL, &result);
    check(result, "clCreateCommandQueueWithProperties", NULL);
}

static cl_program compile(const void *spirv, size_t bytes, uint32_t xmx_lanes)
{
    char options[64];
    snprintf(options, sizeof options, "-cl-std=CL2.0 -DXMX_LANES=%u", xmx_lanes);
    const char *source = xmx_source;
    cl_program parts[] = {clCreateProgramWithIL(cpu_context, spirv, bytes, NULL),
                          clCreateProgramWithSource(cpu_context, 1, &source, NULL, NULL)};
    for (int i = 0; i < 2; i++)
        check(clCompileProgram(parts[i], 0, NULL, options, 0, NULL, NULL, NULL, NULL), "clCompileProgram", parts[i]);
    cl_int result = CL_SUCCESS;
    cl_program linked = clLinkProgram(cpu_context, 0, NULL, "", 2, parts, NULL, NULL, &result);
    check(result, "clLinkProgram", linked);
    for (int i = 0; i < 2; i++)
        clReleaseProgram(parts[i]);
    return linked;
}

/* NULL if the file is empty, or this runtime cannot use it. */
static cl_program load(FILE *file)
{
    fseek(file, 0, SEEK_END);
    const size_t bytes = ftell(file);
    unsigned char *binary = zeroed(bytes + 1);
    rewind(file);
    cl_program program = NULL;
    if (bytes && fread(binary, bytes, 1, file) == 1)
        program = clCreateProgramWithBinary(cpu_context, 1, &cpu, &bytes, (const unsigned char **)&binary, NULL, NULL);
    free(binary);
    return program && clBuildProgram(program, 0, NULL, "", NULL, NULL) == CL_SUCCESS ? program : NULL;
}

static void save(cl_program program, FILE *file)
{
    size_t bytes = 0;
    CHECK(clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof bytes, &bytes, NULL));
    unsigned char *binary = zeroed(bytes);
    CHECK(clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL));
    rewind(file);
    REQUIRE(ftruncate(fileno(file), 0) == 0 && fwrite(binary, bytes, 1, file) == 1, "cannot write to " CACHE_FOLDER);
    free(binary);
}

/* FNV-1a. */
static uint64_t hash(uint64_t state, const void *data, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++)
        state = (state ^ ((const uint8_t *)data)[i]) * UINT64_C(0x100000001b3);
    return state;
}

/* The lock makes a test that runs beside another wait for its program, rather than compile it too. */
static cl_program load_or_compile(uint64_t key, const void *spirv, size_t bytes, uint32_t xmx_lanes)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, CACHE_FOLDER "/%016llx", (unsigned long long)key);
    FILE *file = fopen(path, "a+be");
    REQUIRE(file && flock(fileno(file), LOCK_EX) == 0, "cannot write to " CACHE_FOLDER);
    cl_program program = load(file);
    if (!program) {
        program = compile(spirv, bytes, xmx_lanes);
        save(program, file);
    }
    fclose(file);
    return program;
}

cl_kernel opencl_kernel(const void *spirv, size_t bytes, uint32_t xmx_lanes, const char *name)
{
    static struct {
        uint64_t key;
        cl_program program;
    } known[256];
    if (!queue)
        start();
    if (!memmem(spirv, bytes, "matrix_mad", strlen("matrix_mad")))
        xmx_lanes = 0; /* one program then serves every device */
    const uint64_t key = hash(hash(xmx_lanes, xmx_source, strlen(xmx_source)), spirv, bytes);
    size_t index = 0;
    while (known[index].program && known[index].key != key)
        REQUIRE(++index < sizeof known / sizeof known[0], "too many modules");
    if (!known[index].program) {
        known[index].key = key;
        known[index].program = load_or_compile(key, spirv, bytes, xmx_lanes);
    }
    cl_int result = CL_SUCCESS;
    cl_kernel kernel = clCreateKernel(known[index].program, name, &result);
    check(result, "clCreateKernel", NULL);
    return kernel;
}

static void set_argument(cl_kernel kernel, cl_uint index, const struct _ze_kernel_handle_t *launch,
                         ze_context_handle_t context)
{
    const argument *given = &launch->arguments[index];
    REQUIRE(given->bytes, "an argument was never set");
    if (!(launch->global_pointers >> index & 1)) {
        CHECK(clSetKernelArg(kernel, index, given->bytes, given->is_null ? NULL : given->value));
        return;
    }
    void *pointer = NULL;
    REQUIRE(given->bytes == sizeof pointer, "a pointer argument has another size");
    memcpy(&pointer, given->value, sizeof pointer);
    REQUIRE(!pointer || context_owns(context, pointer, 0), "a pointer is not in live memory of the kernel's context");
    CHECK(clSetKernelArgSVMPointer(kernel, index, pointer));
}

void opencl_run(cl_kernel kernel, const struct _ze_kernel_handle_t *launch, ze_group_count_t groups,
                ze_context_handle_t context)
{
    cl_uint count = 0;
    CHECK(clGetKernelInfo(kernel, CL_KERNEL_NUM_ARGS, sizeof count, &count, NULL));
    REQUIRE(count < MAX_ARGUMENTS && !launch->arguments[count].bytes, "more arguments were set than the kernel has");
    for (cl_uint i = 0; i < count; i++)
        set_argument(kernel, i, launch, context);
    cl_ulong local_bytes = 0;
    CHECK(clGetKernelWorkGroupInfo(kernel, cpu, CL_KERNEL_LOCAL_MEM_SIZE, sizeof local_bytes, &local_bytes, NULL));
    REQUIRE(local_bytes <= MAX_LOCAL_BYTES, "the kernel needs more local memory than the device has");

    const size_t *local = launch->group_size;
    const size_t global[] = {local[0] * groups.groupCountX, local[1] * groups.groupCountY,
                             local[2] * groups.groupCountZ};
    CHECK(clEnqueueNDRangeKernel(queue, kernel, 3, NULL, global, local, 0, NULL, NULL));
    CHECK(clFinish(queue));
}
