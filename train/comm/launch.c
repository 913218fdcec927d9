/* Started alone, the program runs mpirun on itself, and stays as its parent: on SIGTERM, mpirun
 * would kill the ranks a second later, in the middle of their save. */
#include "base/text.h"
#include "comm/world.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define LAUNCHED "RESHARD_LAUNCHED"
#define NOT_STARTED 127

/* For Open MPI 4 and 5. The user's own settings win. */
static const char *const settings[][2] = {
    {LAUNCHED, "1"},
    {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
    {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
    {"OMPI_MCA_rmaps_base_oversubscribe", "1"},
    {"PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"},
    {"OMPI_MCA_hwloc_base_binding_policy", "none"}, /* a rank may have several threads */
    {"PRTE_MCA_hwloc_default_binding_policy", "none"},
    {"OMPI_MCA_mpi_yield_when_idle", "1"},
    {"OMPI_MCA_orte_execute_quiet", "1"}, /* the ranks say why they failed */
    {"OMPI_MCA_odls_base_sigkill_timeout", "0"},
    /* Looking for displays and PCI devices takes a quarter of a start, and nothing is bound. */
    {"HWLOC_COMPONENTS", "-gl,-opencl,-pci,-linuxio"},
    /* One host needs no ssh and no network; containers often forbid the single copy. */
    {"OMPI_MCA_plm", "isolated"},
    {"OMPI_MCA_pml", "ob1"},
    {"OMPI_MCA_btl", "self,vader"},
    {"OMPI_MCA_btl_vader_single_copy_mechanism", "none"},
};

bool rs_is_under_launcher(void) {
    return getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMIX_RANK") || getenv("PMI_RANK") ||
           (getenv("SLURM_STEP_NUM_TASKS") && !rs_same(getenv("SLURM_STEP_NUM_TASKS"), "1"));
}

bool rs_launched_itself(void) {
    return getenv(LAUNCHED) != NULL;
}

void rs_follow_launcher(void) {
    if (rs_launched_itself())
        prctl(PR_SET_PDEATHSIG, SIGKILL);
}

/* In a process group of its own, mpirun sees only the terminal's signals that are passed on to it.
 * Slurm and systemd send SIGTERM to every process of a job, so that one stays blocked. */
static void become_mpirun(char **command, pid_t parent, sigset_t *mask) {
    sigaddset(mask, SIGTERM);
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigprocmask(SIG_SETMASK, mask, NULL);
    int nothing = open("/dev/null", O_RDONLY);
    if (getppid() != parent || nothing < 0 || dup2(nothing, STDIN_FILENO) < 0)
        _exit(NOT_STARTED);
    for (size_t i = 0; i < RS_COUNT(settings); i++)
        setenv(settings[i][0], settings[i][1], false);
    execv(command[0], command);
    execvp("mpirun", command);
    _exit(NOT_STARTED);
}

static rs_status make_command(char ***out, int ranks, char **argv, rs_arena *arena, rs_error *err) {
    size_t count = 0;
    while (argv[count])
        count++;
    char *program;
    const char *number;
    RS_NEW(*out, count + 4, arena, err);
    RS_NEW(program, PATH_MAX, arena, err);
    if (readlink("/proc/self/exe", program, PATH_MAX - 1) < 0)
        return rs_fail(err, RS_EIO, "cannot find this program's file: %s", strerror(errno));
    RS_TRY(rs_arena_printf(&number, arena, err, "%d", ranks));
    char *head[] = {RS_MPIEXEC, "-n", (char *)number, program};
    memcpy(*out, head, sizeof head);
    memcpy(*out + RS_COUNT(head), argv + 1, count * sizeof *argv);
    return RS_OK;
}

static int wait_and_forward(pid_t child, const sigset_t *signals) {
    int status = 0;
    while (waitpid(child, &status, WNOHANG) == 0) {
        int received = sigwaitinfo(signals, NULL);
        if (received == SIGTERM || received == SIGUSR1)
            kill(child, SIGUSR1);
        else if (received == SIGINT)
            kill(child, SIGINT);
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

rs_status rs_launch(int *exit_status, int ranks, char **argv, rs_arena *arena, rs_error *err) {
    static const int watched[] = {SIGTERM, SIGUSR1, SIGINT, SIGCHLD};
    char **command;
    sigset_t signals;
    sigset_t before;
    RS_TRY(make_command(&command, ranks, argv, arena, err));
    sigemptyset(&signals);
    for (size_t i = 0; i < RS_COUNT(watched); i++)
        sigaddset(&signals, watched[i]);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &signals, &before);
    pid_t parent = getpid();
    pid_t child = fork();
    if (child < 0)
        return rs_fail(err, RS_EIO, "cannot start mpirun: %s", strerror(errno));
    if (child == 0)
        become_mpirun(command, parent, &before);
    *exit_status = wait_and_forward(child, &signals);
    if (*exit_status == NOT_STARTED)
        return rs_fail(err, RS_EIO, "cannot run mpirun for %d ranks; install Open MPI", ranks);
    if (*exit_status > 128)
        return rs_fail(err, RS_EIO, "a rank was killed by signal %d (%s), so all were ended",
                       *exit_status - 128, strsignal(*exit_status - 128));
    if (*exit_status != 0 && *exit_status != 2)
        return rs_fail(err, RS_EIO, "mpirun ended with status %d", *exit_status);
    return RS_OK;
}
