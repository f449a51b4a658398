/* Carries out the host's commands on one device. */
#ifndef KERNWRIGHT_COMMANDS_H
#define KERNWRIGHT_COMMANDS_H

enum { MALFORMED_EXIT = 2 };

/* Returns 0 when the host has gone, or MALFORMED_EXIT after a request that makes no sense. */
int serve(int from, int to);

#endif
