/* kernel_conformance cpu KERNEL_SET [CASE]
 * kernel_conformance cuda PATH_OF_MODULE [CASE] */
#include "suite.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

enum { EXIT_SKIPPED = 77 };

typedef struct {
    const char *name;
    void (*run)(void);
    bool per_row;
} test_case;

static const ms_backend_options alone = {.local_rank = 0, .local_size = 1};

static void skip(const char *reason) {
    printf("skipped: %s\n", reason);
    exit(EXIT_SKIPPED);
}

static ms_backend *open_cpu(const char *set, const char *threads) {
    setenv("MOONSHARD_CPU_KERNELS", set, 1);
    setenv("MOONSHARD_POISON", "1", 1);
    setenv("OMP_NUM_THREADS", threads, 1);
    ms_error error;
    ms_backend *backend = ms_cpu_open(&alone, &error);
    if (backend) return backend;
    if (strstr(error.message, "cannot run")) skip(error.message);
    printf("FAILED: %s\n", error.message);
    exit(1);
}

static ms_backend *open_cuda(const char *path) {
    void *module = dlopen(path, RTLD_NOW);
    if (!module) skip(dlerror());
    ms_backend *(*open_backend)(const ms_backend_options *, ms_error *) = NULL;
    *(void **)&open_backend = dlsym(module, "ms_cuda_open");
    if (!open_backend) {
        printf("FAILED: %s\n", dlerror());
        exit(1);
    }
    ms_error error;
    ms_backend *backend = open_backend(&alone, &error);
    if (!backend) skip(error.message);
    return backend;
}

static uint64_t run_pass(const test_case *test, suite_state pass) {
    pass.failures = suite.failures;
    suite = pass;
    test->run();
    begin("%s", test->name);
    return suite.digest;
}

/* `second` is the same back end on more threads, where that means something. */
static void run_case(const test_case *test, ms_dtype dtype, ms_backend *first, ms_backend *second) {
    uint64_t digest = run_pass(test, (suite_state){.backend = first, .dtype = dtype});
    if (run_pass(test, (suite_state){.backend = second, .dtype = dtype}) != digest) {
        fail("bits changed with the thread count, or from run to run");
    }
    /* On the CPU, nothing at all depends on alignment. */
    if (run_pass(test, (suite_state){.backend = first, .dtype = dtype, .shift = 1}) != digest &&
        (test->per_row || first->host_addressable)) {
        fail("bits changed with alignment");
    }
    if (test->per_row && run_pass(test, (suite_state){.backend = first, .dtype = dtype, .split = true}) != digest) {
        fail("bits changed when calls were cut into pieces");
    }
}

int main(int count, char **words) {
#define LIST_CASE(name, per_row) {#name, test_##name, per_row},
    static const test_case cases[] = {CASES(LIST_CASE)};
    if (count < 3) {
        printf("usage: %s cpu KERNEL_SET [CASE], or cuda PATH_OF_MODULE [CASE]\n", words[0]);
        return 2;
    }
    bool cuda = strcmp(words[1], "cuda") == 0;
    ms_backend *first = cuda ? open_cuda(words[2]) : open_cpu(words[2], "1");
    ms_backend *second = cuda ? first : open_cpu(words[2], "3");
    printf("%s\n", first->description);
    int ran = 0;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        if (count > 3 && strcmp(words[3], cases[i].name) != 0) continue;
        int failures = suite.failures;
        run_case(&cases[i], MS_FP32, first, second);
        run_case(&cases[i], MS_BF16, first, second);
        printf("%s: %s\n", cases[i].name, suite.failures == failures ? "ok" : "FAILED");
        fflush(stdout);
        ran++;
    }
    if (second != first) second->close(second);
    first->close(first);
    return ran > 0 && suite.failures == 0 ? 0 : 1;
}
