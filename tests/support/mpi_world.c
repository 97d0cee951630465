/* Each rank prints its world, an all-reduce, and where it finds itself. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc > 1) {
        /* Say that the world is up, and hold it until the named file appears. */
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 0) fclose(fopen("world-is-up", "w"));
        while (access(argv[1], F_OK) != 0) usleep(20000);
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    char command[400];
    snprintf(command, sizeof command,
             "echo rank %d %d $COSCHED_NODE [$CUDA_VISIBLE_DEVICES] $EXPORTED $COSCHED_PARTITION"
             " $(grep -c $COSCHED_PARTITION /proc/self/cgroup) > rank.%d",
             size, sum, rank);
    int failed = system(command);
    MPI_Finalize();
    return failed != 0;
}
