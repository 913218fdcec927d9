/* reshard-mpi: reshard, with a conversion shared among the ranks of an MPI job. */
#include "api/command.h"
#include "cli/command_line.h"
#include "cli/terminal.h"
#include "transport.h"

#include <stdio.h>

#define EXIT_FAILED 2

static rs_transport *transport;

static void join(rs_options *options) {
    options->transport = transport;
}

/* A rank that fails before the writing begins meets the others here. */
static rs_status agree(rs_status own, rs_error *err) {
    return rs_process_group_agree(&transport->group, own, err);
}

static const sharing together = {.join = join, .agree = agree};

/* Rank 0 speaks for all, and alone runs the commands that are not shared. */
static int run(int argc, char **argv) {
    if (transport->group.rank == 0)
        return run_command_line(argc, argv, &together);
    if (argc < 2 || !is_shared_command(argv[1]))
        return 0;
    if (!freopen("/dev/null", "w", stdout) || !freopen("/dev/null", "w", stderr))
        return EXIT_FAILED;
    return run_command_line(argc, argv, &together);
}

int main(int argc, char **argv) {
    rs_error err;
    int status = EXIT_FAILED;
    if (rs_mpi_init(&transport, &err) == RS_OK)
        status = run(argc, argv);
    else
        print_error("%s", err.message);
    rs_mpi_finalize();
    return status;
}
