/* Two MPI ranks swap messages of many sizes, and check them. */
#include <mpi.h>
#include <stdio.h>

#define MOST (1 << 20)

static int out[MOST], in[MOST];

int main(int argc, char **argv)
{
	int rank, wrong = 0, total;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	for (int n = 1; n <= MOST; n *= 4) {
		for (int i = 0; i < n; i++)
			out[i] = 2 * (i + n) + rank;
		MPI_Sendrecv(out, n, MPI_INT, !rank, 0, in, n, MPI_INT, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		for (int i = 0; i < n; i++)
			wrong += in[i] != 2 * (i + n) + !rank;
	}
	MPI_Allreduce(&wrong, &total, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	if (rank == 0)
		printf("%d wrong words\n", total);
	MPI_Finalize();
	return total != 0;
}
