/* A name service that lists a user's groups only once the test has read from it and answered. */
#include <sys/types.h>
#include <unistd.h>

enum { TEST_SOCKET = 100 };

int getgrouplist(const char *user, gid_t group, gid_t *groups, int *count)
{
    char byte = '?';
    (void)user;
    if (write(TEST_SOCKET, &byte, 1) != 1 || read(TEST_SOCKET, &byte, 1) != 1)
        return -1;
    groups[0] = group;
    return *count = 1;
}
