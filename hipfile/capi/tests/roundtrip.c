/* A file goes to the GPU and back to another file, through the asynchronous calls on a stream.
 * Usage: roundtrip FOLDER */

#define _GNU_SOURCE
#include <fcntl.h>
#include <hipfile.h>
#include <unistd.h>

#include "gpu.h"

int main(int argc, char **argv) {
    CHECK(argc == 2 && chdir(argv[1]) == 0);
    const char *runtime = gpu_open();
    size_t size = 1 << 20;
    hoff_t zero = 0;
    ssize_t bytes_read = -1, bytes_written = -1;

    unsigned char *expected = pattern(size), *found = malloc(size + 1);
    int seed = open("read.bin", O_WRONLY | O_CREAT | O_TRUNC, 0644);
    CHECK(write(seed, expected, size) == (ssize_t)size && close(seed) == 0);

    void *buffer = gpu_alloc(size);
    void *stream = gpu_library ? gpu_stream() : NULL;
    gpu_zero(buffer, size, stream);
    OK(hipFileBufRegister(buffer, size, 0));
    int in = open("read.bin", O_RDONLY | O_DIRECT), out = open("write.bin", O_WRONLY | O_CREAT | O_TRUNC | O_DIRECT, 0644);
    hipFileHandle_t source = register_fd(in), target = register_fd(out);

    OK(hipFileReadAsync(source, buffer, &size, &zero, &zero, &bytes_read, stream));
    OK(hipFileWriteAsync(target, buffer, &size, &zero, &zero, &bytes_written, stream));
    gpu_synchronize(stream);
    CHECK(bytes_read == (ssize_t)size && bytes_written == (ssize_t)size);

    CHECK(ftruncate(out, size) == 0);
    hipFileHandleDeregister(source);
    hipFileHandleDeregister(target);
    OK(hipFileBufDeregister(buffer));
    CHECK(close(in) == 0 && close(out) == 0);
    CHECK(read(open("write.bin", O_RDONLY), found, size + 1) == (ssize_t)size && memcmp(found, expected, size) == 0);
    printf("OK  round trip of %zu bytes (%s)\n", size, runtime);
    return 0;
}
