/* Runs another program, and waits for what it prints. It blocks, so it is not for the agent. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct process {
	char *const
		*arguments; /* the program first, and NULL last. A bare name is found in PATH. */
	char *const *variables; /* "NAME=VALUE", up to a NULL, on top of this process's own */
	bool interactive;	/* it may read standard input */
	unsigned int timeout_ms;
	char *output; /* takes its standard output, which must be shorter than output_max */
	size_t output_max;

	/* The results, which start as 0. */
	size_t output_size;
	int exit_status;
	int signal; /* that ended it */
};

/* Returns 0 however the program ended, -ENOENT if there is none, -ETIMEDOUT or -EMSGSIZE. */
int process_run(struct process *process);
