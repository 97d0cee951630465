/* The OpenMP job: Jacobi sweeps of the heat equation on a square, SIDE points each way.
 *
 * It starts from the slowest mode, which each sweep scales by cos(pi h), so the answer is known.
 */
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s SIDE SWEEPS\n", argv[0]);
        return 2;
    }
    const long side = atol(argv[1]), sweeps = atol(argv[2]), row = side + 2;
    const double angle = M_PI / (side + 1);
    double *fields[2] = {calloc(row * row, sizeof(double)), calloc(row * row, sizeof(double))};
    if (!fields[0] || !fields[1]) {
        perror("calloc");
        return 1;
    }
    const double began = omp_get_wtime(), decay = pow(cos(angle), sweeps);
    long wrong = 0, threads = 0;
#pragma omp parallel reduction(+ : wrong, threads)
    {
        threads = 1;
#pragma omp for schedule(static)
        for (long y = 1; y <= side; y++)
            for (long x = 1; x <= side; x++)
                fields[0][y * row + x] = sin(x * angle) * sin(y * angle);
        for (long sweep = 0; sweep < sweeps; sweep++) {
            const double *restrict from = fields[sweep % 2];
            double *restrict to = fields[1 - sweep % 2];
#pragma omp for schedule(static)
            for (long y = 1; y <= side; y++)
                for (long i = y * row + 1; i <= y * row + side; i++)
                    to[i] = (from[i - 1] + from[i + 1] + from[i - row] + from[i + row]) / 4;
        }
#pragma omp for schedule(static)
        for (long y = 1; y <= side; y++)
            for (long x = 1; x <= side; x++) {
                const double exact = decay * sin(x * angle) * sin(y * angle);
                wrong += !(fabs(fields[sweeps % 2][y * row + x] - exact) <= 1e-8 * decay);
            }
    }
    printf("{\"ok\": %s, \"width\": %ld, \"work_s\": %f}\n", wrong ? "false" : "true", threads,
           omp_get_wtime() - began);
    return wrong != 0;
}
