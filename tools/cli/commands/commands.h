/* The commands that need nothing of Linux. Each is in the file of its name. */
#pragma once

#include "tools/cli/core/cli.h"

extern const struct command check_command, completion_command, connections_command,
	endpoints_command, explain_command, flows_command, fqdn_command, ipam_command,
	manual_command, map_command, nodes_command, services_command, status_command,
	suggest_command, top_command, ui_command;

/* The part of the table of commands that both main programs have. */
#define PORTABLE_COMMANDS                                                                        \
	&check_command, &completion_command, &connections_command, &endpoints_command,           \
		&explain_command, &flows_command, &fqdn_command, &ipam_command, &manual_command, \
		&map_command, &nodes_command, &services_command, &status_command,                \
		&suggest_command, &top_command, &ui_command

/* These have no `run`: kubectl weft works anywhere, but their work is done by tools/node. */
extern const struct command capture_command, doctor_command;
