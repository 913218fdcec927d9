/* reshard-mpi: reshard, with a conversion shared among the ranks of an MPI job. */
#include "api/command.h"
#include "cli/command_line.h"
#include "cli/terminal.h"
#include "transport.h"

#include <stdio.h>
#include <string.h>

#define EXIT_FAILED 2

static rs_transport *transport;

/* A rank that fails before the writing begins meets the others here. */
static rs_status convert_together(rs_report **out, const char *source, const char *destination,
                                  const rs_options *options, rs_error *err) {
    rs_options shared = *options;
    shared.transport = transport;
    rs_status own = rs_convert(out, source, destination, &shared, err);
    rs_status status = rs_process_group_agree(&transport->group, own, err);
    if (own == RS_OK && status != RS_OK)
        rs_report_free(*out);
    return status;
}

/* Rank 0 speaks for all, and alone runs the commands that are not shared. */
static int run(int argc, char **argv) {
    if (transport->group.rank == 0)
        return run_command_line(argc, argv, convert_together);
    if (argc < 2 || strcmp(argv[1], "convert") != 0)
        return 0;
    if (!freopen("/dev/null", "w", stdout) || !freopen("/dev/null", "w", stderr))
        return EXIT_FAILED;
    return run_command_line(argc, argv, convert_together);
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
