/* Runs one launch of the code in the file `image`, over a file that stands for memory.
 * Arguments: file, units, scratch bytes, array count, each array's offset, then the geometry. */
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef void Kernel(void **arrays, const int64_t *geometry, int64_t begin, int64_t end);

int main(int argc, char **argv) {
    int file = open(argv[1], O_RDWR), count = atoi(argv[4]);
    char *memory = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    int image = open("image", O_RDONLY);
    Kernel *kernel = mmap(NULL, lseek(image, 0, SEEK_END), PROT_READ | PROT_EXEC, MAP_PRIVATE, image, 0);
    void *arrays[count + 1];
    int64_t geometry[argc];
    for (int i = 0; i < count; i++) arrays[i] = memory + atoll(argv[5 + i]);
    for (int i = 5 + count; i < argc; i++) geometry[i - 5 - count] = atoll(argv[i]);
    arrays[count] = aligned_alloc(64, (atoll(argv[3]) | 63) + 1);
    if (atoll(argv[2])) kernel(arrays, geometry, 0, atoll(argv[2]));
    return 0;
}
