/* Preloaded into every process of a test. It logs each attempt to reach, listen on or look up an
 * address, and refuses it before it is made unless the address is exactly 127.0.0.1 or ::1. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static void note(const char *verdict, const char *call, const char *what) {
    int log = open(LOG, O_WRONLY | O_APPEND | O_CREAT, 0600);
    dprintf(log, "%s %s %s %s\n", verdict, call, what, program_invocation_short_name);
    close(log);
}

static int refused_name(const char *call, const char *name) {
    int allowed = !strcmp(name, "127.0.0.1") || !strcmp(name, "::1") ||
                  !strcmp(name, "::ffff:127.0.0.1") || !strcmp(name, "localhost");
    note(allowed ? "allowed" : "refused", call, name);
    if (!allowed) errno = EACCES;
    return !allowed;
}

static int refused(const char *call, const struct sockaddr *address) {
    char text[INET6_ADDRSTRLEN];
    if (address && address->sa_family == AF_INET)
        inet_ntop(AF_INET, &((struct sockaddr_in *)address)->sin_addr, text, sizeof text);
    else if (address && address->sa_family == AF_INET6)
        inet_ntop(AF_INET6, &((struct sockaddr_in6 *)address)->sin6_addr, text, sizeof text);
    else
        return 0;
    return refused_name(call, text);
}

int connect(int fd, __CONST_SOCKADDR_ARG to, socklen_t size) {
    return refused("connect", to.__sockaddr__) ? -1 : REAL(connect)(fd, to, size);
}

/* Binding alone is harmless, and libraries do it to find a free port. */
int listen(int fd, int backlog) {
    struct sockaddr_storage at;
    socklen_t size = sizeof at;
    getsockname(fd, (struct sockaddr *)&at, &size);
    return refused("listen", (struct sockaddr *)&at) ? -1 : REAL(listen)(fd, backlog);
}

ssize_t sendto(int fd, const void *data, size_t n, int flags, __CONST_SOCKADDR_ARG to, socklen_t size) {
    return refused("sendto", to.__sockaddr__) ? -1 : REAL(sendto)(fd, data, n, flags, to, size);
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags) {
    return refused("sendmsg", message->msg_name) ? -1 : REAL(sendmsg)(fd, message, flags);
}

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **found) {
    return name && refused_name("lookup", name) ? EAI_FAIL : REAL(getaddrinfo)(name, service, hints, found);
}
