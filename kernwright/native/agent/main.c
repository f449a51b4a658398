/* Kernwright's agent: it lets a host use this machine's devices, over standard input and output.
 *
 * A child process does the work. The parent only watches: it tells the host when a kernel or a driver has crashed
 * the child, which the host could not otherwise tell from a pulled cable, and it ends a child that hangs once the
 * host has gone.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "commands.h"
#include "wire.h"

/* How long the child has to close its device after the host has gone. */
enum { GRACE_MILLISECONDS = 1000 };

static void require(int condition, const char *what)
{
    if (condition) return;
    fprintf(stderr, "kernwright-agent: %s: %s\n", what, strerror(errno));
    exit(1);
}

/* Moves the link to descriptors of its own, out of reach of a talkative driver, a kernel's printf and a linker. */
static void take_link(int *from, int *to)
{
    *from = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3);
    *to = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 3);
    int nothing = open("/dev/null", O_RDWR);
    require(*from >= 0 && *to >= 0 && nothing >= 0, "standard input and output");
    dup2(nothing, STDIN_FILENO);
    if (dup2(STDERR_FILENO, STDOUT_FILENO) < 0) dup2(nothing, STDOUT_FILENO);
}

static void work(pid_t parent, int from, int to)
{
    /* Crashes are expected here, and a core file of each would be slow and large. */
    const struct rlimit no_core = {0, 0};
    setrlimit(RLIMIT_CORE, &no_core);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    int status = getppid() == parent ? serve(from, to) : 0;
    fflush(NULL);
    _exit(status); /* Some drivers crash in their exit handlers. */
}

/* `life` is a pipe whose other end closes when the child ends. Returns the child's wait status. */
static int watch(pid_t child, int life, int from)
{
    struct pollfd watched[] = {{life, POLLIN, 0}, {from, POLLRDHUP, 0}};
    while (poll(watched, 2, -1) < 0 && errno == EINTR) continue;
    if (!watched[0].revents && poll(watched, 1, GRACE_MILLISECONDS) <= 0) kill(child, SIGKILL);
    int ending = 0;
    while (waitpid(child, &ending, 0) < 0 && errno == EINTR) continue;
    return ending;
}

static int report(int ending, int to)
{
    if (WIFEXITED(ending) && (WEXITSTATUS(ending) == 0 || WEXITSTATUS(ending) == MALFORMED_EXIT))
        return WEXITSTATUS(ending);
    char cause[128];
    if (WIFSIGNALED(ending)) snprintf(cause, sizeof cause, "%s", strsignal(WTERMSIG(ending)));
    else snprintf(cause, sizeof cause, "status %d", WEXITSTATUS(ending));
    send_reply(to, WIRE_CRASHED, cause, NULL);
    return 1;
}

int main(int count, char **arguments)
{
    if (count == 2 && !strcmp(arguments[1], "--version")) {
        printf("kernwright-agent, protocol %d\n", WIRE_VERSION);
        return 0;
    }
    if (count > 1 || isatty(STDIN_FILENO) || isatty(STDOUT_FILENO)) {
        fputs("kernwright-agent speaks a binary protocol, so it takes no arguments and needs a link without a terminal. "
              "Let Kernwright start it, as in: kernwright devices --agent \"adb shell -T PATH\" (or \"ssh -T HOST PATH\")\n",
              stderr);
        return 2;
    }
    int from, to, life[2];
    take_link(&from, &to);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGCHLD, SIG_DFL); /* If the caller ignored it, the child's status would be lost. */
    long cores = sysconf(_SC_NPROCESSORS_ONLN);
    require(send_greeting(to, cores > 0 ? (uint32_t)cores : 1), "the greeting");

    require(pipe2(life, O_CLOEXEC) == 0, "pipe");
    pid_t parent = getpid(), child = fork();
    require(child >= 0, "fork");
    if (child == 0) work(parent, from, to);
    close(life[1]);
    return report(watch(child, life[0], from), to);
}
