/* A stand-in for libcuda, libamdhip64 and libnvidia-ml. STAND_IN_CARDS is such as ",0=works,1=dead". */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_CONTEXT = 201, ECC_UNCORRECTABLE = 214 };
enum { NVML_NOT_SUPPORTED = 3, NVML_LOST = 15 };

static char card[80];
static int initialised_in, ruin, context_users;
/* The shared context is current only in the threads that have launched a kernel, or pushed it. */
static __thread int has_context;

static int is(const char *name, const char *state) {
    char entry[120];
    snprintf(entry, sizeof entry, ",%s=%s", name, state);
    return strstr(getenv("STAND_IN_CARDS"), entry) != NULL;
}

/* As with the real ones, a process that is forked after this call cannot use the driver. */
static int initialise(const char *variable) {
    if (initialised_in) return initialised_in == getpid() ? 0 : NOT_INITIALIZED;
    initialised_in = getpid();
    sscanf(getenv(variable) ? getenv(variable) : "0", "%79[^,]", card);
    return is(card, "") ? 0 : NO_DEVICE;
}

static int open_card(void) {
    while (is(card, "hangs")) pause();
    if (is(card, "crashes")) abort();
    return is(card, "dead") ? ECC_UNCORRECTABLE : 0;
}

static int allocate(void **address, size_t size) { *address = malloc(size); return ruin; }

static int copy(char *to, const char *from, size_t size) {
    memcpy(to, from, size);
    to[size / 2] += is(card, "forgets");
    return ruin;
}

/* For tasks: a kernel that ends in that error, if any. Only later calls tell. */
int launch(int error) {
    int code = initialise(getenv("ROCR_VISIBLE_DEVICES") ? "ROCR_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES");
    if (code || ruin) return code ? code : ruin;
    context_users = has_context = 1;
    ruin = error;
    return 0;
}

int cuInit(unsigned flags) { return initialise("CUDA_VISIBLE_DEVICES"); }
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
int cuCtxCreate_v2(void **context, unsigned flags, int device) { return open_card(); }
int cuMemAlloc_v2(void **address, size_t size) { return allocate(address, size); }
int cuMemcpyHtoD_v2(char *to, const char *from, size_t size) { return copy(to, from, size); }
int cuMemcpyDtoH_v2(char *to, const char *from, size_t size) { return copy(to, from, size); }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, card[0], 16); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = 3 * is(card, "exclusive"); return 0; }
int cuCtxSynchronize(void) { return !initialised_in ? NOT_INITIALIZED : has_context ? ruin : INVALID_CONTEXT; }
int cuCtxPushCurrent_v2(void *context) { has_context++; return 0; }
int cuCtxPopCurrent_v2(void **context) { has_context--; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { context_users++; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { context_users--; return 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *is_active = context_users > 0;
    return initialised_in ? 0 : NOT_INITIALIZED;
}

int cuGetErrorName(int code, const char **name) {
    *name = code == ECC_UNCORRECTABLE ? "CUDA_ERROR_ECC_UNCORRECTABLE" : NULL;
    return !*name;
}

int hipInit(unsigned flags) { return initialise("ROCR_VISIBLE_DEVICES"); }
int hipSetDevice(int device) { return open_card(); }
int hipMalloc(void **address, size_t size) { return allocate(address, size); }
int hipMemcpyHtoD(char *to, const char *from, size_t size) { return copy(to, from, size); }
int hipMemcpyDtoH(char *to, const char *from, size_t size) { return copy(to, from, size); }
int hipDeviceSynchronize(void) { hipInit(0); return ruin; }

/* Cards are 10% busy and a quarter full. Dask asks by number, which fails as it does for a lost card. */
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned number, size_t *handle) { return NVML_LOST; }
int nvmlDeviceGetHandleByUUID(const char *uuid, size_t *handle) { *handle = uuid[0]; return 0; }
int nvmlDeviceGetUtilizationRates(size_t handle, unsigned *use) { *use = 10; return handle == 'M' ? NVML_NOT_SUPPORTED : 0; }

int nvmlDeviceGetMemoryInfo(size_t handle, unsigned long long *total_free_used) {
    total_free_used[0] = 400, total_free_used[1] = 300, total_free_used[2] = 100;
    return 0;
}
